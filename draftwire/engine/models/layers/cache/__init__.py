"""What layers remember: `spec.py` describes it, `plan.py` finds it room, and `layout.py` places one pass in it."""
