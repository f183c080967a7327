"""The examples at the end of each `--help`."""

EXAMPLES = {
    "run": (
        "gpusession run --mem 8G -- python train.py",
        "gpusession run --mem auto --max-time 1:30:00 -- python train.py",
    ),
    "submit": (
        "gpusession submit --mem auto -- python train.py",
        "gpusession submit --mem 8G --file jobs.txt --notify 'mail -s done me'",
        "gpusession submit --grid seed=1..5 -- python train.py --seed {seed}",
    ),
    "edit": (
        "gpusession edit 7-9 --next",
        "gpusession edit --label lr --mem 20G --priority low",
        "gpusession edit --batch 7 --hold",
    ),
    "retry": (
        "gpusession retry --failed",
        "gpusession retry 12 15 --mem 20G",
        "gpusession retry --failed --since yesterday --dry-run",
    ),
    "logs": ("gpusession logs -f 3", "gpusession logs 3-7"),
    "wait": ("gpusession wait", "gpusession wait --batch 7"),
    "cancel": ("gpusession cancel 3 7-9", "gpusession cancel --label lr"),
    "park": ("gpusession park 3",),
    "resume": ("gpusession resume 3",),
    "history": (
        "gpusession history --failed --since 12h",
        "gpusession history --queued",
        "gpusession history 12",
    ),
    "status": ("gpusession status --watch", "gpusession status --hosts gpu1,gpu2,gpu3"),
    "monitor": (
        "gpusession monitor --prometheus textfiles/gpusession.prom",
        "gpusession monitor --once --every 5m",
    ),
    "usage": (
        "gpusession usage --since 7d",
        "gpusession usage --since 2026-11-01 --until 2026-11-30 --html november.html",
    ),
    "doctor": ("gpusession doctor --python .venv/bin/python",),
    "explain": ("gpusession explain train.log",),
    "spark-discover": ("gpusession spark-discover --script",),
    "completion": ("gpusession completion bash",),
}
FIRST_STEPS = (
    "gpusession status",
    "gpusession run --mem 8G -- python train.py",
    "gpusession submit --help",
)
