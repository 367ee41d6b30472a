"""The daemon's status, for a person."""

import click

from client.status import DeviceStatus, Status


def print_status(status: Status) -> None:
    if status.server:
        click.echo(f"Server: {status.server}")
    for line in {status.reason: None, status.trouble: None}:
        if line:
            click.echo(line)
    for device in status.devices:
        click.echo("\n".join(_device(device)))


def _device(device: DeviceStatus) -> list[str]:
    measured = (
        ", ".join(f"{n}: {rate:,.0f}" for n, rate in device.throughputs.items()) or "none yet"
    )
    lines = [
        f"\n{device.name}",
        f"  count     {device.count} ({device.why})",
        f"  ceiling   {device.ceiling} ({device.ceiling_why})",
        f"  steps/s   {device.steps_per_second:,.0f} now; by count, {measured}",
    ]
    for pipeline in device.pipelines:
        work = f"{pipeline.runs} runs of {pipeline.sweep}, {pipeline.progress:.0%}"
        lines.append(f"  pipeline  {work if pipeline.sweep else 'parked'} {pipeline.engine or ''}")
    return lines
