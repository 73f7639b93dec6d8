"""A task says what a recipe's data, model and loss are. Each is one file here, and one line below."""

TASKS = {
    "sft": "snugpack.tasks.sft:SftTask",
    "dpo": "snugpack.tasks.dpo:DpoTask",
    "mlm": "snugpack.tasks.mlm:MlmTask",
    "classify": "snugpack.tasks.classify:ClassifyTask",
    "gist": "snugpack.tasks.gist:GistTask",
    "tools": "snugpack.tasks.tools:ToolsTask",
    "diffusion": "snugpack.tasks.diffusion:DiffusionTask",
}
"""The values of ``task``. A class is imported only when it is asked for, since each has libraries of its own."""
