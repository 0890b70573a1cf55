"""amr key: the public keys that verify outputs, their rotation, and the keys of nodes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Settings, Slice

if TYPE_CHECKING:
    from airflow_amr.support.signing import PublicKey

key = typer.Typer(invoke_without_command=True)
_MAX_KEY_FILE_BYTES = 1 << 20


def read_public_keys(path: Path) -> list["PublicKey"]:
    from airflow_amr.support.signing import public_keys_in

    try:
        with path.open(encoding="utf-8", errors="replace") as stream:
            return public_keys_in(stream.read(_MAX_KEY_FILE_BYTES))
    except OSError as error:
        raise UsageError(f"Cannot read the key file {path}: {error.strerror}.") from error


def keys_of(amr: Slice) -> list["PublicKey"]:
    """The slice's public keys, newest first."""
    from airflow_amr.ledger import keys

    with amr.ledger.reading() as db:
        return keys.held_by(db, keys.AUDITORS)[::-1]


@key.callback()
def show(context: typer.Context) -> None:
    """Print the public key that verifies your jobs' outputs and evidence, then any keys that it replaced.

    Save them in a file, and give that to `amr verify --key` on any machine.
    """
    if context.invoked_subcommand is None:
        from airflow_amr.support.signing import SigningKey

        with Slice(Settings.from_environment(), existing=True) as amr:
            if amr.settings.signing_key and not amr.has_ledger:
                found, whose = (
                    [SigningKey.from_pem(amr.settings.signing_key).public],
                    "the private key in AMR_SIGNING_KEY",
                )
            else:
                found, whose = keys_of(amr) or [amr.key.public], f"the jobs that use {amr}"
        typer.echo("".join(each.pem for each in found), nl=False)
        typer.echo(f"That is the public key for {whose}.", err=True)


@key.command()
def new(file: Annotated[Path, typer.Argument(help="Where to write it, such as /etc/amr/worker.key.")]) -> None:
    """Make a private key for a cluster node or for AMR_SIGNING_KEY, and print its public key."""
    from airflow_amr.support.signing import SigningKey

    try:
        if file.exists():
            raise UsageError(f"{file} exists, and a key is never overwritten. Move it away, or choose another name.")
        typer.echo(SigningKey.load_or_create(file).public.pem, nl=False)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error


@key.command()
def enrol(
    worker: Annotated[str, typer.Argument(help="The node's name, as YARN gives it.")],
    file: Annotated[Path, typer.Argument(help="A file with the public key that `amr key new` printed on that node.")],
) -> None:
    """Register a node's public key. From then on, that node's results are accepted only if it has signed them."""
    from airflow_amr.ledger import keys

    public, *others = read_public_keys(file)
    if others or not worker.strip():
        raise UsageError("Give a worker's name, and a file with one public key.")
    with Slice(Settings.from_environment()) as amr, amr.ledger.writing() as db:
        keys.replace(db, worker, public)
    typer.echo(f"Enrolled key {public.id[:16]} for {worker}. This applies to the jobs that use {amr}.")


@key.command()
def rotate() -> None:
    """Change the key that signs verdicts and outputs.

    The new key is the one in AMR_SIGNING_KEY or, if that is not set, a fresh one. What the old key signed still
    verifies.
    """
    from airflow_amr.ledger import keys
    from airflow_amr.support.signing import SigningKey

    with Slice(Settings.from_environment(), existing=True) as amr:
        used = [each.id for each in keys_of(amr)]
        given, draft = amr.settings.signing_key, amr.home / "auditor.key.new"
        if not (given or amr.home.is_dir()):
            raise UsageError(f"There is no folder {amr.home} to keep a new key in. Set AMR_HOME or AMR_SIGNING_KEY.")
        fresh = SigningKey.from_pem(given) if given else SigningKey.load_or_create(draft)
        if given and fresh.public.id in used:
            raise UsageError("The key in AMR_SIGNING_KEY has been used before. Set it to a new one from `amr key new`.")
        with amr.ledger.writing() as db:
            keys.make_current(db, keys.AUDITORS, fresh.public)
        if not given:
            draft.replace(draft.with_suffix(""))
    typer.echo(
        f"The jobs that use {amr} now sign with key {fresh.public.id[:16]}. Run `amr key`, and give what it prints to "
        "everyone who verifies their outputs."
    )
