"""What people try before they find this package. Each takes a `Run`, and loses no 16-bit weight."""

import gc


def drop_optimizer(run):
    run.engine.optimizer = run.engine.lr_scheduler = None


def drop_every_optimizer(run):
    del run.engine.optimizer
    run.engine.basic_optimizer = run.engine.lr_scheduler = run.optimizer = run.scheduler = run.client = None
    gc.collect()


def clear_state(run):
    run.optimizer.state.clear()
    run.optimizer.param_groups.clear()


def clear_the_optimizers_lists(run):
    for name, value in vars(run.optimizer).items():
        if type(value) is list:
            vars(run.optimizer)[name] = None


def plain_destroy(run):
    run.engine.destroy()


def destroy_the_optimizer(run):
    if hasattr(run.optimizer, "destroy"):
        run.optimizer.destroy()
    drop_optimizer(run)


def move_to_the_host(run):
    run.model.zero_grad()
    run.model.cpu()


ALL = [
    drop_optimizer,
    drop_every_optimizer,
    clear_state,
    clear_the_optimizers_lists,
    plain_destroy,
    destroy_the_optimizer,
    move_to_the_host,
]
