"""Successive halving. A student is a (group, error) pair."""

from swishpress.search.halving import run_successive_halving


def test_halving_keeps_best_of_each_group_and_doubles_steps():
    rounds = []

    def train_students(students, step_count):
        rounds.append((len(students), step_count))
        return students, step_count

    groups = [[(group, (7 * index + group) % 16) for index in range(16)] for group in range(2)]
    students, step_count = run_successive_halving(groups, 700, train_students, lambda student: student[1])
    assert students == [(0, 0), (1, 0)]
    assert rounds == [(32, 100), (8, 200), (2, 400)]
    assert step_count == 700
