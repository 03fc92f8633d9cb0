"""What the paper describes and training never calls. Pure functions.

Algorithm 2 orders transfers: `graph`, `tictac`, and our `ordering`, `exact` and `search`.
Algorithm 3 is `staged`, and `baselines` has the plans that routes are compared with.
"""
