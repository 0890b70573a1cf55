"""Run in an Airflow home that uses the FAB auth manager. Adds the tests' users, and prints every route of the pages."""

import json

from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

from airflow_amr.ui.app import create_app

BASICS = [("can_read", resource) for resource in ("Website", "DAG Runs", "Task Instances")]
LOGS = [("can_read", "Task Logs")]
OWN_ROLES = {
    "sales": [*BASICS, *LOGS, ("can_read", "DAG:sales"), ("can_edit", "DAG:sales")],
    "no_logs": [*BASICS, ("can_read", "DAGs"), ("can_edit", "DAGs")],
    "one_dag_keeper": [
        *BASICS,
        *LOGS,
        ("can_read", "DAG:sales"),
        ("can_edit", "DAG:sales"),
        ("can_edit", "Connections"),
    ],
    "nobody": [("can_read", "Website")],
}

with get_application_builder() as builder:
    manager = builder.sm
    manager.sync_roles()
    for name, permissions in OWN_ROLES.items():
        role = manager.add_role(name)
        for permission in permissions:
            manager.add_permission_to_role(role, manager.create_permission(*permission))
    for role in ("Admin", "Op", "User", "Viewer", *OWN_ROLES):
        name = role.lower()
        assert manager.add_user(name, name, name, f"{name}@example.com", manager.find_role(role), name)

paths = create_app().openapi()["paths"]
print(json.dumps([[method.upper(), path] for path in paths for method in paths[path]]))
