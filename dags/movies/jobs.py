"""The Pig script of the RAMP paper (Park, Ikeda and Widom, VLDB 2011) as four Hadoop Streaming commands."""

from pathlib import Path

HERE = Path(__file__).parent


def commands(tweets, titles, positive, negative, output, python="python3", reducers=2):
    """Each job's arguments, in the order in which they can run. Job NAME writes `output`/NAME.

    Generic options come first, so Hadoop itself takes them too.
    """

    def job(name, source, files, key_fields, reducers, **scripts):
        shipped = ",".join([*dict.fromkeys(str(HERE / script) for script in scripts.values()), *files])
        arguments = ["-D", f"stream.num.map.output.key.fields={key_fields}"]
        arguments += ["-D", f"stream.num.reduce.output.key.fields={key_fields}", "-files", shipped]
        arguments += ["-input", str(source), "-output", f"{output}/{name}", "-numReduceTasks", str(reducers)]
        arguments += ["-cmdenv", "PYTHONPATH=."]  # Hadoop keeps each shipped file in a folder of its own
        return arguments + [word for role, script in scripts.items() for word in (f"-{role}", f"{python} {script}")]

    words, training = str(HERE / "words.py"), [f"{positive}#positive.txt", f"{negative}#negative.txt"]
    replicated = [f"{output}/titles/part-00000#titles.txt"]
    return {
        "titles": job("titles", titles, [words], 1, 1, mapper="titles.py"),
        "ngrams": job("ngrams", tweets, [words, *training], 4, reducers, mapper="rate.py", reducer="distinct.py"),
        "counts": job(
            "counts", f"{output}/ngrams", replicated, 3, 1, mapper="match.py", combiner="add.py", reducer="add.py"
        ),
        "ratings": job("ratings", f"{output}/counts", [], 2, 1, mapper="months.py", reducer="compare.py"),
    }
