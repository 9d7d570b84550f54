"""`settleq episode`, `settleq episodes` and `settleq machine`."""

from typing import Annotated, Literal, get_args

import typer

from settleq.cli.command_group import CommandGroup
from settleq.cli.options import (
    DATABASE_SETTINGS,
    DEFAULT_TIMEOUT_SECONDS,
    REDIS_SETTINGS,
    JsonOption,
    TimeoutOption,
    WorkspaceArgument,
    build_duration_option,
    create_client,
    with_settings,
)
from settleq.cli.output import format_count, format_timestamp, print_json, print_line, print_notice
from settleq.protocol.episodes import (
    STALE_AFTER_SECONDS,
    EpisodeAction,
    EpisodeId,
    Labels,
    ProviderSession,
    SessionId,
    TaskId,
    WorkerId,
)
from settleq.protocol.errors import ArgumentError
from settleq.protocol.values import WorkspaceId
from settleq.settings import Settings
lazy from settleq.admin import episodes
lazy from settleq.admin.database import open_database
lazy from settleq.core.state_machines import build_state_machines

app = CommandGroup(section="Episodes")

ProviderOption = Annotated[
    str | None, typer.Option("--provider", metavar="NAME", help="The model provider of --session.")
]
SessionOption = Annotated[
    str | None, typer.Option("--session", metavar="ID", help="That provider's session id.")
]
TaskOption = Annotated[
    str | None, typer.Option("--task", metavar="ID", help="Label the episode with this task id.")
]


@app.command("episode")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def transition_episode(
    settings: Settings,
    action: Annotated[
        EpisodeAction,
        typer.Argument(metavar="ACTION", help=f"One of: {', '.join(get_args(EpisodeAction))}."),
    ],
    workspace_id: WorkspaceArgument,
    episode_id: Annotated[
        str | None,
        typer.Argument(
            metavar="EPISODE",
            help="The episode's id. If it is omitted, --provider and --session identify it.",
        ),
    ] = None,
    provider: ProviderOption = None,
    session_id: SessionOption = None,
    task_id: TaskOption = None,
    worker_id: Annotated[
        str | None,
        typer.Option(
            "--worker", metavar="ID", help="Label it with the process or host that runs the agent."
        ),
    ] = None,
    older_than: Annotated[
        float | None,
        build_duration_option("--older-than", "Apply only after this long without activity."),
    ] = None,
    transition_id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="A transition id, to make a retry idempotent."),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Open, resume, checkpoint, detach, close or recover an episode."""
    labels = Labels(
        _parse_session(provider, session_id),
        TaskId(task_id) if task_id else None,
        WorkerId(worker_id) if worker_id else None,
    )
    result = episodes.transition_episode(
        settings,
        create_client(settings, timeout),
        WorkspaceId(workspace_id),
        None if episode_id is None else EpisodeId(episode_id),
        action,
        labels=labels,
        older_than=older_than,
        transition_id=transition_id,
    )
    episode = result.reply.episode
    if as_json:
        print_json(result.reply)
    elif result.was_already_closed and episode.closed_at:
        closed_at = format_timestamp(episode.closed_at)
        print_line(f"Episode {episode.id} is already closed, since {closed_at}.")
    else:
        print_line(f"Episode {episode.id} is {episode.state}.")


@app.command("episodes")
@with_settings(*REDIS_SETTINGS, *DATABASE_SETTINGS)
def list_episodes(
    settings: Settings,
    workspace_id: WorkspaceArgument,
    provider: ProviderOption = None,
    session_id: SessionOption = None,
    stale_after: Annotated[
        float | None,
        build_duration_option(
            "--stale-after",
            f"The inactivity that makes an episode stale, by default {STALE_AFTER_SECONDS // 60}m.",
        ),
    ] = None,
    recover_stale: Annotated[
        bool, typer.Option("--recover", help="First detach and close the stale episodes.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """List a workspace's episodes, with edit counts and freshness."""
    workspace_id, session = WorkspaceId(workspace_id), _parse_session(provider, session_id)
    if stale_after is None:
        stale_after = STALE_AFTER_SECONDS
    is_empty = True
    with open_database(settings) as database:
        if recover_stale:
            client = create_client(settings, timeout)
            recovered_episodes = episodes.recover_stale_episodes(
                database, client, workspace_id, session=session, stale_after=stale_after
            )
            print_notice(f"Recovered {format_count(len(recovered_episodes), 'episode')}.")
        for summary in episodes.iter_episodes(
            database, workspace_id, session=session, stale_after=stale_after
        ):
            is_empty = False
            if as_json:
                print_json(summary)
            else:
                print_line(_format_summary(summary))
    if is_empty:
        print_notice("No episode was found.")


@app.command("machine")
def print_state_machines(
    machine_name: Annotated[
        Literal["episode", "operation"] | None,
        typer.Argument(metavar="NAME", help="Print only this one: episode or operation."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the state machines, as Mermaid or as JSON."""
    for name, transitions in build_state_machines().items():
        if machine_name not in (None, name):
            continue
        if as_json:
            edges = [
                {"from": source, "on": label, "to": target} for source, label, target in transitions
            ]
            print_json({"machine": name, "transitions": edges})
        else:
            print(f"---\ntitle: {name}\n---\nstateDiagram-v2")
            for source, label, target in transitions:
                print(f"    {source or '[*]'} --> {target}: {label}")


def _parse_session(provider: str | None, session_id: str | None) -> ProviderSession | None:
    if (provider is None) != (session_id is None):
        raise ArgumentError(
            "Give both --provider and --session, because two providers may use the same session id."
        )
    return ProviderSession(provider, SessionId(session_id)) if provider and session_id else None


def _format_summary(summary: episodes.EpisodeSummary) -> str:
    episode, labels = summary.episode, summary.episode.labels
    columns = [
        f"{episode.state:<8}",
        f"{summary.freshness:<7}",
        format_timestamp(summary.last_activity),
        episode.id,
        format_count(summary.edit_count, "edit"),
    ]
    if labels.session:
        columns.append(f"session {labels.session.provider}/{labels.session.id}")
    if labels.task:
        columns.append(f"task {labels.task}")
    if labels.worker:
        columns.append(f"worker {labels.worker}")
    return "  ".join(columns)
