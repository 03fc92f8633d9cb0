"""Lost, repeated, late and damaged messages, and nodes that come and go."""

import copy
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array

from tests.integrations.flower_app.local import NODES, SIZE, Federation, arrays_of, noise, pull
from thinwire.integrations.flower.envelope import KEY, Upload, seal, unseal

ROUNDS = 6


def lose_message(_deliver, _message):
    return []


def lose_reply(deliver, message):
    deliver(message)
    return []


def repeat_message(deliver, message):
    return deliver(message) + deliver(message)


def repeat_reply(deliver, message):
    return deliver(message) * 2


def damage(field, value):
    def fault(deliver, message):
        [reply] = deliver(message)
        reply.content[KEY][field] = value(reply.content[KEY][field])
        return [reply]

    return fault


def reseal(**changes):
    """Damage that comes with a correct checksum, as from a client with a bug."""

    def fault(deliver, message):
        [reply] = deliver(message)
        upload, rest = unseal(reply.content, Upload)
        reply.content = seal(rest, replace(upload, **changes), without="")
        return [reply]

    return fault


def strip(deliver, message):
    [reply] = deliver(message)
    del reply.content[KEY]
    return [reply]


def flip(data):
    return data[:9] + bytes([data[9] ^ 4]) + data[10:]


def drift(arrays, node, server_round):
    """Fixed updates, and then none while the residuals drain, so that the sum is known."""
    return {"w": arrays["w"] + noise(node, server_round) * (server_round <= ROUNDS)}


def everyone(server_round, fault):
    # Were only some to fail, the others' residuals would count for more than a third each.
    return {(node, server_round): fault for node in range(NODES)}


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lose_message, None),
        (lose_reply, None),
        (strip, "is ThinwireMod among"),
        (damage("step", flip), "checksum is wrong"),
        (damage("ticket", str), "'ticket' is missing or mistyped"),
        (damage("format", lambda _: 9), "format 9"),
        (reseal(step=b"\x10"), "is damaged"),
        (reseal(exact=b"123"), "do not fit"),
        (reseal(ticket=1), "answers an earlier message"),
    ],
)
def test_a_failed_round_is_left_out_and_no_residual_is_lost(fault, error, caplog):
    federation = Federation(drift, faults=everyone(3, fault) | everyone(4, fault))
    skipped = sum(noise(n, r) for n in range(NODES) for r in (3, 4)) / NODES
    total = sum(noise(n, r) for n in range(NODES) for r in range(1, ROUNDS + 1)) / NODES
    np.testing.assert_allclose(federation.run(ROUNDS + 14)["w"], total - skipped, atol=0.02)
    assert federation.agrees()
    assert sum(federation.whole_models()) == NODES
    assert error is None or error in caplog.text


@pytest.mark.parametrize("fault", [repeat_message, repeat_reply])
def test_repeats_count_once(fault):
    repeated = Federation(faults={(0, 2): fault, (1, 3): fault})
    np.testing.assert_allclose(repeated.run(5)["w"], Federation().run(5)["w"], atol=1e-5)
    assert repeated.agrees()


def test_a_lost_reply_leaves_the_node_as_if_it_had_not_been_asked():
    def residual_after(fault):
        federation = Federation(drift, faults={(0, 3): fault})
        federation.run(3)
        [residual] = federation.contexts[0].state["thinwire.residuals"].values()
        assert federation.agrees()
        return residual.numpy()

    kept = residual_after(lose_reply)
    assert kept.any()
    np.testing.assert_array_equal(kept, residual_after(lose_message))


def test_a_message_that_was_overtaken_changes_nothing():
    late = []

    def hold(_deliver, message):
        late.append(message)
        return []

    def release(deliver, message):
        return deliver(message) + deliver(late.pop())

    overtaken = Federation(drift, faults={(0, 2): hold, (0, 4): release})
    lost = Federation(drift, faults={(0, 2): lose_message})
    np.testing.assert_allclose(overtaken.run(6)["w"], lost.run(6)["w"], atol=1e-5)
    assert ["overtaken" in error for error in overtaken.errors] == [True]


def test_a_node_that_replied_but_kept_its_old_state_sends_nothing_twice():
    def forget(deliver, message):
        before = copy.deepcopy(federation.contexts[0].state)
        replies = deliver(message)
        federation.contexts[0].state = before
        return replies

    federation = Federation(faults={(0, 3): forget})
    federation.run(3)
    assert federation.agrees()
    assert not federation.contexts[0].state["thinwire.residuals"]
    assert federation.contexts[1].state["thinwire.residuals"]


@pytest.mark.parametrize(
    ("trained", "error"),
    [
        ({"w": np.full(SIZE, np.nan)}, "the update of 'w' is not finite"),
        ({"w": np.zeros(7)}, "'w' has the shape (7,)"),
        ({"v": np.zeros(SIZE)}, "has the array 'v'"),
    ],
)
def test_a_bad_update_is_named_and_reaches_nobody(trained, error):
    broken = Federation(lambda a, *when: trained if when == (1, 2) else pull(a, *when))
    lost = Federation(faults={(1, 2): lose_message})
    np.testing.assert_allclose(broken.run(4)["w"], lost.run(4)["w"], atol=1e-5)
    assert [error in reason for reason in broken.errors] == [True]


def restart(federation, _message):
    federation.boot(0)


def corrupt_copy(federation, _message):
    federation.contexts[0].state["thinwire.model"]["w"] = Array(noise(5))


def corrupt_download(_federation, message):
    message.content[KEY]["digest"] = b"12345678"


@pytest.mark.parametrize("mishap", [restart, corrupt_copy, corrupt_download])
def test_a_node_that_cannot_follow_gets_the_whole_model_in_the_same_round(mishap):
    def fault(deliver, message):
        mishap(federation, message)
        return deliver(message)

    federation = Federation(faults={(0, 3): fault})
    federation.run(4)
    assert federation.whole_models() == [NODES, 0, 1, 0]
    assert len(federation.configs) == 4 * NODES
    assert federation.agrees()


@pytest.mark.parametrize(("away", "whole"), [(3, 0), (8, 1)])
def test_a_node_that_was_away_gets_the_steps_or_the_model_whichever_is_less(away, whole):
    def learn(arrays, node, server_round):
        return {**pull(arrays, node, server_round), "n": arrays["n"] + (server_round == 3)}

    def attendance(server_round, _arrays):
        federation.absent = [0] if 1 <= server_round <= away else []

    federation = Federation(learn, ratio=5)
    initial = {"w": np.zeros(SIZE, np.float32), "n": np.array(0)}
    assert federation.run(away + 2, initial, evaluate_fn=attendance)["n"] == 1
    assert federation.whole_models() == [NODES] + [0] * away + [whole]
    assert federation.agrees()
    assert not federation.errors


def test_a_new_node_joins():
    federation = Federation()
    federation.run(4, evaluate_fn=lambda r, _: federation.boot(NODES) if r == 2 else None)
    assert federation.whole_models() == [NODES, 0, 1, 0]
    assert len(federation.held) == NODES + 1
    assert federation.agrees()


def test_a_checkpoint_holds_what_the_server_has_not_sent():
    federation = Federation(drift, ratio=1)
    federation.strategy = Federation(ratio=200).strategy
    published = federation.run(1)["w"]
    mean = sum(noise(node, 1) for node in range(NODES)) / NODES
    assert np.abs(published - mean).max() > 0.5
    np.testing.assert_allclose(arrays_of(federation.strategy.checkpoint())["w"], mean, atol=1e-5)
