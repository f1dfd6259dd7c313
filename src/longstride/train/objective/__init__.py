"""What a run minimises: the loss that the model's own library would compute on the whole global batch.

In every update and evaluation:

1. `task.Task` holds the model and the loss. Start reading there.
2. `model_call` calls the model, and keeps the logits, the model's own loss and any penalty.
3. `losses` has the loss and the metrics. `averaging` turns their values into a sum and a weight. Those add up over
   micro-batches and ranks to the mean of the whole batch.
4. A coupled loss, such as a contrastive loss, is no such mean. Each micro-batch then runs only up to a `join_point`,
   and `whole_batch` goes on from there with the values of all micro-batches. `layout` concatenates those values.
5. A language model skips its `head`, and `chunked` computes the loss without ever holding all the logits.

Once, before the first update, `dry_run` finds out which of these cases applies, and records that in `task.Objective`.
"""
