"""An agent's state: its logged form, paths into it, and the ops that lead from one state to the next."""
