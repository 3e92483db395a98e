"""What reads cost, against release 0.1 and as the log grows: python -m benchmarks.reads [AGENTS]

Every agent has 500 records, spread over a day. A hundred agents go through the writer, and they are the
ones that are read. The rest of the fleet are copies of them made in SQL, under other ids, times and
hashes. One more agent has a long history. Release 0.1 fills each store, and both releases then read it.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.loads import agent, keyed
from benchmarks.reading import DAY_US, LONG_RECORDS, RECORDS, START_US, WRITTEN
from tests.support.release import TODAY, installed_release


def run(installation, *job):
    return installation.run(Path(__file__).with_name("reading.py"), json.dumps(job))


def saved(file, lengths):
    load = keyed(agent(name, records, START_US, DAY_US) for name, records in lengths.items())
    Path(file).write_text("\n".join(message.hex() for _, message in load))
    return file


def main(folder, agents="10000"):
    lengths, release = dict.fromkeys(WRITTEN, RECORDS), installed_release()
    sizes = run(TODAY, "size", f"{folder}/size", saved(f"{folder}/short", lengths))
    detail = ", ".join(f"{table} {each:.1f}" for table, each in sizes.items())
    print(f"Bytes on disk for each record: {sum(sizes.values()):.1f} ({detail})", flush=True)
    load = saved(f"{folder}/all", {**lengths, "long": LONG_RECORDS})
    run(release, "fill", f"{folder}/tenth", load, int(agents) // 10)
    run(release, "fill", f"{folder}/whole", load, int(agents))
    tenth = run(TODAY, "measure", f"{folder}/tenth")
    then, now = (run(each, "measure", f"{folder}/whole") for each in (release, TODAY))
    print(f"{int(agents) * RECORDS + LONG_RECORDS:,} records")
    print(f"{'':<40}{'Time':>10}{'In 0.1':>12}{'Ratio':>8}  CPU against a tenth of the log")
    for name, (cpu, wall) in now.items():
        earlier = then[name][1]
        print(f"{name:<40}{wall:7.0f} ms{earlier:9.0f} ms{wall / earlier:8.2f}{cpu / tenth[name][0]:8.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, *sys.argv[1:])
