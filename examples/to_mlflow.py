"""Send a run's metrics to MLflow.

    longstride train digits --set log=examples/to_mlflow.py:log

MLflow's own variables say where they go, such as MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME. To resume a run
there as well, set MLFLOW_RUN_ID.
"""

import mlflow


def log(row):
    """The first call starts MLflow's run, and the end of the process finishes it."""
    mlflow.log_metrics({name: value for name, value in row.items() if value is not None}, step=row["step"])
