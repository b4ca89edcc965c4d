"""The groups in which `serve --help` and `scheduler --help` show their flags."""

import click

GROUPS = {
    "Start with these": "--model --adapter --adapter-dir --http --state-dir",
    "The base model": "--served-model-name --revision --load-format --dtype --quantize",
    "Replies": "--max-context --tool-call-format --reasoning-format --logprobs-mode --speculate",
    "Adapters": "--keep-versions --allow-hub-adapters",
    "Device and memory": """
        --device --kernels --tuning --max-batch-tokens --kv-memory --kv-dtype --adapter-memory --adapter-host-memory
        --adapter-disk --image-memory
    """,
    "Addresses and access": """
        --listen --api-keys --tls-cert --tls-key --tls-client-ca --allow-unauthenticated --allow-origin
        --allow-control-tokens
    """,
    "Metrics and the log": "--metrics-listen --metrics-adapter-names --log-format",
    "Many GPUs and hosts": """
        --replicas --tensor-parallel --expert-parallel --pipeline-parallel --pipeline-layers --executor-listen
        --executor-secret-file --executor-tls-cert --executor-tls-key
    """,
    "A fleet": "--registry --adapter-store --keep-unused-files --allow-other-base",
    "Limits": """
        --max-queue --max-tenant-queue --max-message --max-prompt --max-images --max-stops --max-stop-length
        --max-upload
    """,
    "Timeouts": "--stall-timeout --executor-timeout --step-timeout --executor-wait --grace-period",
}
OTHERS = "Other options"


class ServerCommand(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        by_flag = {option.opts[0]: option.get_help_record(context) for option in self.get_params(context)}
        ungrouped = {flag: record for flag, record in by_flag.items() if record}  # A hidden flag has no record.
        for title, flags in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([ungrouped.pop(flag) for flag in flags.split() if flag in ungrouped])
        with formatter.section(OTHERS):
            formatter.write_dl(list(ungrouped.values()))
