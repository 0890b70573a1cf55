from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.history.attempt_queries import AttemptGroup, AttemptRow
from airflow_amr.ui.drawing import HEIGHT, MAX_LANES, ROW, WIDTH, lay_out_bars, lay_out_graph, lay_out_timeline
from airflow_amr.ui.rendering import contrast, last_names


def attempt(task, number, state, worker, started, ended):
    return AttemptRow(task, number, state, worker, started, ended, 0, 0, "", "")


def group(state, worker, count, started=1, ended=11):
    return AttemptGroup(state, worker, "", count, count, started, ended, 0, 0, 0, 0, None)


def test_a_reroute_leads_from_the_wrong_attempt_to_its_rerun_and_overlaps_get_rows():
    attempts = [
        attempt("m-00000", 0, "passed", "a", 1, 8),
        attempt("m-00001", 0, "wrong", "b", 1, 3),
        attempt("m-00001", 1, "passed", "a", 6, 11),
        attempt("r-00000", 0, "running", "", None, None),
    ]
    drawn = lay_out_timeline(attempts, [group("passed", "a", 4)])
    ((before, after),) = drawn.reroutes
    assert (before.of, before.x, before.width) == (attempts[1], 0, 20)
    assert (after.of, after.x, after.y) == (attempts[2], 50, ROW)
    assert [(lane.worker, lane.height // ROW) for lane in drawn.lanes] == [("a", 2), ("b", 1)]


def test_a_huge_job_is_drawn_in_bands_and_keeps_the_workers_that_had_trouble():
    trouble = [attempt("m-00001", 0, "wrong", "z-bad", 1, 3), attempt("m-00001", 1, "passed", "z-good", 4, 6)]
    drawn = lay_out_timeline(trouble, [group("passed", f"host-{number}", 1000) for number in range(100)])
    assert [lane.worker for lane in drawn.lanes[-2:]] == ["z-bad", "z-good"]
    assert (len(drawn.bars), drawn.hidden_workers, len(drawn.reroutes)) == (MAX_LANES, 86, 1)


@given(st.sets(st.sampled_from(list(combinations("abcdefg", 2)))))
def test_a_graph_runs_left_to_right_and_no_nodes_overlap(edges):
    drawn = lay_out_graph("gfedcba", sorted(edges))
    for source, target in edges:
        assert drawn.places[source][0] + WIDTH < drawn.places[target][0] <= drawn.width - WIDTH
    for (x, y), (other_x, other_y) in combinations(drawn.places.values(), 2):
        assert x != other_x or abs(y - other_y) > HEIGHT


def test_boxes_tell_apart_inputs_whose_last_folders_are_alike():
    paths = [f"/data/{region}/clicks/dt=2026-03-05" for region in ("eu", "us")]
    assert [last_names(path, paths) for path in paths] == ["eu/clicks/dt=2026-03-05", "us/clicks/dt=2026-03-05"]
    assert lay_out_graph(paths, [], longest_label=40).node_width > WIDTH


def test_bars_stack_up_to_the_tallest_day():
    drawn = lay_out_bars([1, 0, 3], [0, 0, 1])
    assert [(each.column, each.y, each.height) for each in drawn.pieces] == [(0, 75, 25), (2, 25, 75), (2, 0, 25)]
    assert lay_out_bars([0, 0]) == ([], 0)


@given(st.text("ab", max_size=6), st.text("ab", max_size=6))
def test_a_contrast_marks_all_that_differs(text, other):
    (start, middle, end), theirs = contrast(text, other), contrast(other, text)
    assert start + middle + end == text
    assert (start, end) == (theirs[0], theirs[2])
    assert bool(middle or theirs[1]) == (text != other)
