"""Usage: python tests/benchmarks/gate_ladder.py SOURCE [OPTION...]

Releases a source, and prints each file's figures beside its limits and the plan's estimate of its size.
"""

import json
import subprocess
import sys


def quantship(command):
    arguments = [sys.executable, "-m", "quantship", command, *sys.argv[1:], "--json"]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    estimates = {variant["name"]: variant["size_bytes"] for variant in quantship("plan")["variants"]}
    print("| Variant | Layer bits | KLD (limit) | p99 (limit) | Top token (limit) | Plan's error | Verdict |")
    for variant in quantship("release")["variants"][1:]:
        fidelity, limits = variant["fidelity"], variant["limits"]
        findings = ", ".join(f"{finding['check']} {finding['severity']}" for finding in variant["findings"])
        cells = [variant["name"]]
        if fidelity:
            cells += [
                f"{variant['layer_bits_per_weight']:.2f}",
                f"{fidelity['kld']:.3f} ({limits['max_kld']:.2f})",
                f"{fidelity['kld_p99']:.2f} ({limits['max_kld_p99']:.1f})",
                f"{fidelity['top_token_agreement']:.0%} ({limits['min_top_token_agreement']:.0%})",
                f"{estimates[variant['name']] / variant['size_bytes'] - 1:+.1%}",
            ]
        print(f"| {' | '.join(cells)} | {variant['status']}{f' ({findings})' if findings else ''} |")
