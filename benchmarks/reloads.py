"""Reloads under load, every fifth with a broken file.

    python -m benchmarks.reloads [--reloads 50]

The embedded detector, with new weights and labels each time, beside a model that stays. Both are on two stand-in DLA
cores and the stand-in GPU, all replaying. A stand-in core has 16 handles, as a real one does. It fails unless every
request is answered, each wholly by one version, no lane restarts, and memory and open files stay flat.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import machine, open_files, print_checks, resident_mb
from service.common.percentiles import nearest_rank
from tests.reloading import Site, under_load
from tests.servers import serving

CLIENTS = ["changing"] * 4 + ["steady"] * 2
PAUSE_S = 0.03
MOST_GROWTH_MB = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reloads", type=int, default=50, choices=range(10, 101), metavar="10..100")
    count = parser.parse_args().reloads
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        site, report = Site(folder, "dla", "gpu"), folder / "report"
        env = {"ABREAST_HOME": folder, "STANDIN_DLA_REPORT": report}
        env |= {"STANDIN_DLA_REPLAY_MS": 3.82, "STANDIN_GPU_REPLAY_MS": 3.82}
        with serving(site.config, jetson=True, env=env) as server:
            pids = {"front": server.process.pid} | {device: lane["pid"] for device, lane in server.lanes().items()}
            seconds, usage, as_expected = [], [], 0
            with under_load(server, CLIENTS, PAUSE_S) as tally:
                for number in range(1, count + 1):
                    site.write(number)
                    fault = site.damage(number // 5) if number % 5 == 3 else None
                    began, reply = time.monotonic(), server.http.post("/v1/reload")
                    if fault is None:
                        seconds.append(time.monotonic() - began)
                        as_expected += reply.json().get("changed") == ["changing"]
                    else:
                        as_expected += reply.status_code == 409 and fault in reply.json()["error"]
                    usage.append({name: (resident_mb(pid), open_files(pid)) for name, pid in pids.items()})
            restarts = sum(lane["restarts"] for lane in server.lanes().values())
            status = server.stop()
        complaints = report.read_text() if report.exists() else ""

    versions = {version for _, version, _ in tally.answers}
    print(f"{machine()}; stand-in DLA cores and GPU; {len(CLIENTS)} clients")
    print(f"{len(seconds)} reloads took {statistics.median(seconds):.1f} s at the median, with their builds.")
    print(f"{count - len(seconds)} had a broken file. Requests by status: {dict(tally.statuses)}")
    print(f"{len(versions)} versions answered.")
    for model, latencies in tally.latencies_ms.items():
        p50, p99, most = (nearest_rank(sorted(latencies), percent) for percent in (50, 99, 100))
        print(f"{model}: p50 {p50:.0f} ms, p99 {p99:.0f} ms, the slowest {most:.0f} ms")
    print(f"{'Medians by fifth of the run':28}{'resident MB':>35}{'open files':>25}")
    is_flat = True
    for name in pids:
        fifths = [[each[name] for each in usage[part * count // 5 : (part + 1) * count // 5]] for part in range(5)]
        megabytes, files = ([statistics.median(each[column] for each in part) for part in fifths] for column in (0, 1))
        print(f"{name:28}{''.join(f'{each:7.1f}' for each in megabytes)}{''.join(f'{each:5.0f}' for each in files)}")
        is_flat &= megabytes[-1] - megabytes[1] < MOST_GROWTH_MB and files[-1] <= files[1] + 1
    checks = {
        "Every reload ended as it should": as_expected == count,
        "Every request was answered": set(tally.statuses) == {200},
        "Each answer came wholly from one version": tally.is_unmixed and len(versions) >= len(seconds),
        "No lane restarted, and the server stopped cleanly": (restarts, status) == (0, 0),
        "The stand-ins saw no leak or misuse of a handle": not complaints,
        "Memory and open files stayed flat": is_flat,
    }
    return print_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
