import hashlib
import json
import tarfile

from benchmarks.derive_data import PUBLISHED, SGD_FILES, SOLVERS, from_gsm8k, from_sgd


def test_the_dialogue_files_follow_from_sgd_byte_for_byte(shared_data, tmp_path):
    needed = {"sgd/train/schema.json", *(f"sgd/train/dialogues_{number:03}.json" for number in SGD_FILES)}
    (tmp_path / "sgd" / "train").mkdir(parents=True)
    with tarfile.open(shared_data / "sgd.tar.xz", "r|xz") as archive:
        for member in (member for member in archive if member.name in needed):
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    derived = {name: hashlib.sha256(content).hexdigest() for name, content in from_sgd(tmp_path / "sgd").items()}
    assert derived == {name: PUBLISHED[name] for name in ("dialogue-state.jsonl", "replies.jsonl")}


def test_the_published_digests_are_those_of_the_files(shared_data):
    assert {name: hashlib.sha256((shared_data / name).read_bytes()).hexdigest() for name in PUBLISHED} == PUBLISHED


def test_a_pair_prefers_the_human_solution_to_the_first_wrong_one(tmp_path):
    def problem(*correct):
        solutions = {name: {"is_correct": flag, "solution": name} for name, flag in zip(SOLVERS, correct, strict=True)}
        return json.dumps({"question": "4 ÷ 2", "ground_truth": "A: 2", **solutions})

    (data := tmp_path / "grade_school_math" / "data").mkdir(parents=True)
    (data / "test.jsonl").write_bytes(b'{"question": "q", "answer": "a"}\r\n')
    (data / "example_model_solutions.jsonl").write_text(f"{problem(1, 1, 1, 1)}\n{problem(1, 0, 0, 1)}\n")
    assert from_gsm8k(tmp_path) == {
        "math.jsonl": b'{"question": "q", "answer": "a"}\n',
        "math-preferences.jsonl": '{"prompt": "4 ÷ 2\\n", "chosen": "A: 2", "rejected": "6b_verification"}\n'.encode(),
    }
