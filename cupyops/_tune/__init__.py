"""`python -m cupyops tune`: checks the mainloops on the user's card, and times their candidates.

`command` runs `child` in processes of its own. Those run the `checks` and the `workloads`.
"""
