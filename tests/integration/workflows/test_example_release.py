"""The release of the example project."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "example_project"


def test_it_publishes_only_what_was_approved_and_always_tidies(project):
    project.env |= {"PYTHONPATH": str(EXAMPLE)}
    source = """
        from celery_wheel.testing import Timeline
        from video.app import wheel

        with Timeline(app, "2031-01-10 12:00") as timeline:
            for schedule in wheel.schedules.list():
                wheel.schedules.pause(schedule.name)
            runs = [wheel.workflows.start("release", {"video": video}) for video in (7, 8)]
            timeline.advance("1d", run=True)
            wheel.workflows.signal(runs[0].id, "approved", "thanks")
            timeline.advance("3d", run=True)
            assert [wheel.workflows.get_run(run.id).state for run in runs] == ["succeeded", "failed"]
    """
    said = project.python(source, module="video.app").stdout
    assert [said.count(words) for words in ("Encoded video 7", "Encoded video 8", "Published")] == [3, 2, 3]
    assert "Published 7-480p.mp4, 7-720p.mp4, 7-1080p.mp4 in fr, approved with thanks" in said
    assert "files of video 7  " in said
    assert "files of video 8. No signal 'approved' came" in said
