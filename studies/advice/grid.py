"""What full-length runs say of a recipe: the best of a grid over the learning rate, the warm-up and the momentum."""

WARMUPS = ("5%", "20%", "40%")
MOMENTA = (0.9, 0.95, 0.8, 0.6)


def at_size(runs, size):
    """The overrides that change the batch size, and keep the number of examples."""
    recipe = runs.recipe
    if not isinstance(recipe.steps, int):
        return (f"batch_size={size}",)
    return f"batch_size={size}", f"steps={round(recipe.steps * recipe.batch_size / size)}"


def with_momentum(runs, momentum):
    table = runs.recipe.optimizer
    if table.name in ("sgd", "lars", "larc", "rmsprop", "muon"):
        return f"optimizer.momentum={momentum}"
    return f"optimizer.betas=[{momentum},{table.options.get('betas', (0, 0.999))[1]}]"


def tune_lr(runs, overrides, start=0, factor=2):
    """Move the learning rate by `factor` until both neighbours do worse. Return its rung and its overrides."""

    def at(rung):
        return *overrides, f"optimizer.lr={runs.recipe.optimizer.lr * factor**rung:.3g}"

    def badness(rung):
        return runs.badness(*at(rung)), rung

    while (best := min((start - 1, start, start + 1), key=badness)) != start:
        start = best
    return best, at(best)


def best_of_grid(runs, size, warmups=WARMUPS, momenta=MOMENTA, finalists=3):
    """The overrides that do best on a validation split. Each pair of warm-up and momentum gets its own search."""
    if runs.recipe.optimizer.name == "rmsprop":  # Its own momentum is 0.
        momenta = (*momenta, 0)
    start, found = 0, []
    for momentum in momenta:
        for warmup in warmups:
            overrides = *at_size(runs, size), f"schedule.warmup={warmup}", with_momentum(runs, momentum)
            start, best = tune_lr(runs, overrides, start)
            found.append(best)
    # A setting at the edge of stability may be the best with one seed, and fail with the next.
    leaders = sorted(found, key=lambda overrides: runs.badness(*overrides))[:finalists]
    if finalists == 1:
        return leaders[0]
    return min(
        leaders, key=lambda each: runs.badness(*each) + sum(runs.badness(*each, f"seed={s}") for s in (4, 5))
    )
