"""amr key: the slice's public keys, their rotation, and the keys of nodes."""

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
    """Print the slice's public key, then any that it has retired, for `amr verify --key` elsewhere."""
    if context.invoked_subcommand is None:
        from airflow_amr.support.signing import SigningKey

        with Slice(Settings.from_environment(), existing=True) as amr:
            if amr.settings.signing_key and not amr.has_ledger:
                found, whose = [SigningKey.from_pem(amr.settings.signing_key).public], "AMR_SIGNING_KEY"
            else:
                found, whose = keys_of(amr) or [amr.key.public], str(amr)
        typer.echo("".join(each.pem for each in found), nl=False)
        typer.echo(f"That is the public key of {whose}.", err=True)


@key.command()
def new(file: Annotated[Path, typer.Argument(help="Where to write it, such as /etc/amr/worker.key.")]) -> None:
    """Make a private key, for a node or for AMR_SIGNING_KEY, and print its public key."""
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
    file: Annotated[Path, typer.Argument(help="The public key that `amr key new` printed there.")],
) -> None:
    """From now on, take a receipt from this worker only if this key signed it."""
    from airflow_amr.ledger import keys

    public, *others = read_public_keys(file)
    if others or not worker.strip():
        raise UsageError("Give a worker's name, and a file with one public key.")
    with Slice(Settings.from_environment()) as amr, amr.ledger.writing() as db:
        keys.replace(db, worker, public)
    typer.echo(f"Enrolled key {public.id[:16]} for {worker}, in {amr}.")


@key.command()
def rotate() -> None:
    """Sign with a new key from now on: the one in AMR_SIGNING_KEY, or else a fresh one. Old verdicts still verify."""
    from airflow_amr.ledger import keys
    from airflow_amr.support.signing import SigningKey

    with Slice(Settings.from_environment(), existing=True) as amr:
        used = [each.id for each in keys_of(amr)]
        given, draft = amr.settings.signing_key, amr.home / "auditor.key.new"
        if not (given or amr.home.is_dir()):
            raise UsageError(f"There is no home at {amr.home} to keep a new key in. Set AMR_HOME or AMR_SIGNING_KEY.")
        fresh = SigningKey.from_pem(given) if given else SigningKey.load_or_create(draft)
        if given and fresh.public.id in used:
            raise UsageError("The slice has used AMR_SIGNING_KEY already. Set it to a new key from `amr key new`.")
        with amr.ledger.writing() as db:
            keys.make_current(db, keys.AUDITORS, fresh.public)
        if not given:
            draft.replace(draft.with_suffix(""))
    typer.echo(f"From now on {amr} signs with key {fresh.public.id[:16]}. Hand out what `amr key` prints again.")
