"""The curves of a run that was resumed, or that is still going."""

from lpm_nerfstudio.report.figures import read_history


def test_repeated_steps_count_once_and_an_unfinished_line_not_at_all(tmp_path):
    path = tmp_path / "metrics.jsonl"
    lines = ['{"step": 0, "loss": 3}', '{"step": 50, "loss": 2}', '{"step": 50, "loss": 1}', '{"step": 100, "lo']
    path.write_text("\n".join(lines))
    assert read_history(path) == [{"step": 0, "loss": 3}, {"step": 50, "loss": 1}]
