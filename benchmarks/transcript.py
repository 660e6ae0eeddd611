"""Measure the memory, CPU time and prompt size for transcripts of 2 to 200 MB, also as a single line."""

import argparse
import json
import random
import tempfile
import time
import tracemalloc
from pathlib import Path
from uuid import UUID

from prefect_pulse.models.curate.transcripts import TranscriptExcerpt

MB = 1_000_000
WORDS = ["the", "test", "fails", "because", "index", "is", "missing", "so", "add", "migration", "first"]


def format_record(rng, role, content):
    message, uuid = {"role": role, "content": content}, str(UUID(int=rng.getrandbits(128)))
    return json.dumps({"cwd": "/code/shop", "type": role, "message": message, "uuid": uuid}) + "\n"


def generate_exchange(rng):
    def generate_text(max_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(3, max_words)))

    return (
        format_record(rng, "user", generate_text(60))
        + format_record(rng, "user", [{"type": "tool_result", "content": generate_text(30) * 40}])
        + format_record(rng, "assistant", [{"type": "text", "text": generate_text(300)}])
    )


def write_many_lines(stream, size, rng):
    while stream.tell() < size:
        stream.write(generate_exchange(rng))


def write_single_line(stream, size, rng):
    start, end = format_record(rng, "user", "Why does this fail? PASTED").split("PASTED")
    stream.write(generate_exchange(rng) + start)
    while stream.tell() < size:
        stream.write("a pasted log " * 10_000)
    stream.write(end + generate_exchange(rng))


def read_excerpt(file):
    with file.open("rb") as stream:
        sample = TranscriptExcerpt(stream).sample
    return sample.turn_count, len(sample.format_text())


def parse_lines(file):
    with file.open("rb") as stream:
        for line in stream:
            json.loads(line)


def measure_cpu_seconds(function, file):
    start_time = time.process_time()
    function(file)
    return time.process_time() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--directory", help="where to generate the transcripts; default: a temporary directory"
    )
    with tempfile.TemporaryDirectory(dir=parser.parse_args().directory) as directory:
        file = Path(directory, "session.jsonl")
        for layout, write_transcript, megabytes in (
            ("many lines", write_many_lines, 2),
            ("many lines", write_many_lines, 20),
            ("many lines", write_many_lines, 200),
            ("one line", write_single_line, 20),
            ("one line", write_single_line, 200),
        ):
            with file.open("w") as stream:
                write_transcript(stream, megabytes * MB, random.Random(0))
            excerpt_s, parse_s = (
                measure_cpu_seconds(read_excerpt, file),
                measure_cpu_seconds(parse_lines, file),
            )
            tracemalloc.start()
            turn_count, prompt_length = read_excerpt(file)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{layout:10} {megabytes:3} MB: peak {peak / MB:.2f} MB, {turn_count:,} turns into "
                f"{prompt_length:,} characters, {excerpt_s:.2f} CPU-s "
                f"({excerpt_s / parse_s:.1f} times parsing each line)"
            )


if __name__ == "__main__":
    main()
