"""Whether a run has the sizes of a paper's. The learning rate is free, since the papers tuned theirs."""

from dpbench.records import Record

# A task's training examples, and the batches and epochs of its recipes.
TRAINING = {
    "sst2": (67349, [(1000, 3), (2048, 6), (512, 3)]),
    "qnli": (104743, [(2000, 6), (2048, 6)]),
    "qqp": (363846, [(6000, 18), (2048, 6)]),
    "mnli": (392702, [(6000, 18), (2048, 6)]),
    "e2e": (42061, [(1000, 10), (1024, 10)]),
    "cifar10": (50000, [(1000, 3), (500, 10)]),
    "cifar100": (50000, [(1000, 3)]),
    "celeba": (162770, [(500, 10)]),
}
NOTEBOOK = ("cifar10", 40000, 512, 10)
MOST_DELTA = 1e-5
# A model's millions of parameters, and the one length that it was timed at, if there was one.
TIMING = {"gpt2": (124.4, 100), "gpt2-medium": (354.8, 100), "gpt2-large": (774.0, 100)}
TIMING |= {"resnet101": (42.5, 512), "resnet152": (58.2, 512)}
ANY_LENGTH = {"roberta-base": 124.6, "roberta-large": 355.4, "resnet50": 23.5}


def follows_a_paper(record: Record) -> bool:
    config, metrics, job = record["config"], record["metrics"], record["job"]
    if job == "lmo":
        sizes = config["task"]["train_examples"], config["batch_size"], config["privacy"]["delta"]
        return sizes == (67349, 2048, 1e-10)
    if job == "speed":
        name, length = config["model"]["name"], metrics["seq_len"] or metrics["image_size"]
        millions, timed_at = TIMING.get(name, (ANY_LENGTH.get(name, 0), length))
        return abs(metrics["parameters"] / 1e6 - millions) < 0.02 * millions and length == timed_at
    if job != "train":
        return True
    task, model, privacy = config["task"], config["model"], record["privacy"]
    examples, recipes = TRAINING.get(task["name"], (0, []))
    run = task["name"], privacy["examples"], config["batch_size"], config["epochs"]
    sized = run == NOTEBOOK or (privacy["examples"] == examples and run[2:] in recipes)
    as_published = not (task.get("path") or task["eval_examples"]) and (
        model["pretrained"] or model["name"] == "convnet"
    )
    return sized and as_published and privacy["delta"] <= MOST_DELTA
