"""Progress without a terminal."""

from datetime import datetime

from jobs.terminal import show_progress_bars


def test_log_lines_have_the_time_the_rate_and_the_time_left(monkeypatch, capsys):
    clock = {"seconds": 0}
    monkeypatch.setattr("jobs.terminal.time.monotonic", lambda: clock["seconds"])
    monkeypatch.setenv("FORCE_COLOR", "1")
    with show_progress_bars() as progress:
        for seconds, completed_count in [(0, 0), (10, 5), (40, 80), (50, 90), (500, 1000)]:
            clock["seconds"] = seconds
            progress("Labeling [a]", completed_count, 1000)
    stdout, stderr = capsys.readouterr()
    times, messages = zip(*(line.split(" ", 1) for line in stderr.splitlines()), strict=True)
    assert messages == ("Labeling [a]: 80/1000, 2.00/s, 0:07:40 left", "Labeling [a]: 1000/1000, 2.00/s")
    assert all(datetime.fromisoformat(time).tzinfo for time in times)
    assert stdout == ""
