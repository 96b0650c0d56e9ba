"""Search for the best compressed model.

`run_search` drives every goal. A `Goal` supplies policies. A `SearchPolicy` proposes `TrialSpec`s, which are plain
data. The `Scheduler` runs them within the budgets, on a `TrialExecutor` that builds, trains and validates a student
and returns a `Candidate`. `select_candidate` then uses the test rows, once, to choose the result.

The teacher is the original model, and a student is a smaller model derived from it. A check is one metric's loss of
quality, with confidence bounds and a limit. A candidate passes if every upper bound is within its limit on the
validation rows. In `Hyperparameters`, whose names are those of the report, `trust` is the weight of the labels and
`jitter` is the input noise.
"""
