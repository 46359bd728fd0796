"""Print the table in docs/hardware.md: the acceptance at which a remote drafter breaks even. It is arithmetic."""

STEPS_MS = (5, 10, 30, 150)
ROUND_TRIPS_MS = (0.5, 2, 5, 10, 25, 50)
VERIFY_STEPS = 1.3
DRAFT_STEPS = 0.1
LONGEST_CHAIN = 5


def speed_up(acceptance: float, step_ms: float, round_trip_ms: float) -> float:
    """At the best length of chain, when each round waits for the drafter."""
    return max(
        sum(acceptance**depth for depth in range(chain + 1))
        / (VERIFY_STEPS + chain * DRAFT_STEPS + round_trip_ms / step_ms)
        for chain in range(1, LONGEST_CHAIN + 1)
    )


def break_even(step_ms: float, round_trip_ms: float) -> str:
    enough = (percent for percent in range(101) if speed_up(percent / 100, step_ms, round_trip_ms) >= 1)
    return next((f"{percent}%" for percent in enough), "never")


if __name__ == "__main__":
    print("| Round trip |", *(f"{step} ms step |" for step in STEPS_MS))
    print("|---" * (1 + len(STEPS_MS)) + "|")
    for trip in ROUND_TRIPS_MS:
        print(f"| {trip} ms |", *(f"{break_even(step, trip)} |" for step in STEPS_MS))
