"""Usage: python -m tests.benchmarks.eval_errors

Simulates 10,000 variants for each row, and prints how often the test of task scores rejects and passes them.
"""

from tests.support.paired_simulation import simulate

STANDARD = (5153, 2376, 5000, 1319, 541)
CASES = (
    ("`standard`", STANDARD, 0.1, 0, 0.02),
    ("`standard`", STANDARD, 0.3, 0, 0.02),
    ("`standard`", STANDARD, 0.1, 0, 0),
    ("20 tasks of 500", (500,) * 20, 0.2, 0, 0),
    ("20 tasks of 30", (30,) * 20, 0.2, 0, 0),
    ("`standard`", STANDARD, 0.03, 0, 0.02),
    ("`standard`", STANDARD, 0.1, -0.02, 0.02),
    ("`standard`", STANDARD, 0.2, -0.05, 0.02),
)

if __name__ == "__main__":
    print("| Tasks | Flips | True difference | Margin | Rejected | Tasks that pass | Interval covers | Items run |")
    for name, sizes, flip_rate, difference, margin in CASES:
        shares = simulate(sizes, flip_rate, difference, margin, 10_000)
        figures = " | ".join(f"{shares[key]:.2%}" for key in ("rejected", "pass", "covered", "items"))
        print(f"| {name} | {flip_rate:.0%} | {100 * difference:g} | {100 * margin:g} | {figures} |", flush=True)
