def overdrawn(state, previous, mutation):
    return f"{mutation['agent_id']} is overdrawn." if state["balance"] < 0 else None
