import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from airflow_amr.storage.filesystems import LOCAL


class ToLoginPage(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.send_response(302)
        self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/login")
        self.end_headers()

    do_DELETE = do_PUT


def write(url):
    with LOCAL.open_write(url):
        pass


@pytest.mark.parametrize("act", [LOCAL.make_folder, LOCAL.remove, write])
def test_a_gateways_redirect_is_not_success(act):
    with HTTPServer(("127.0.0.1", 0), ToLoginPage) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(OSError, match="answered 302"):
                act(f"webhdfs://127.0.0.1:{gateway.server_port}/a")
        finally:
            gateway.shutdown()
