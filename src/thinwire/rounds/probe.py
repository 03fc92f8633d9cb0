"""Meets the other ranks only to measure the links."""

from thinwire.net.collective import Group
from thinwire.net.environment import find_rendezvous
from thinwire.net.probe import measure, node_names
from thinwire.net.rendezvous import meet
from thinwire.rounds.start import closing_on_error
from thinwire.route.topology import Topology


def probe_links(timeout: float, insecure: bool) -> Topology:
    """The network among this run's ranks, measured for longer than a run's own start does."""
    mesh, names = meet(find_rendezvous(timeout, insecure), (), timeout, 10 * timeout, insecure)
    with closing_on_error(mesh):
        group = Group(mesh, mesh.workers, channel=0)
        network = measure(group, node_names(names), most=2**30, thorough=True)
    mesh.close()
    return network
