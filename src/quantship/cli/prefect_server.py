"""The embedded Prefect server. Usage: python -m quantship.cli.prefect_server SOCKET

It imports at once, touches its database only after a line on standard input, and stops when that input ends.
"""

import gc
import os
import socket
import sys
import threading

_STOP_SECONDS = 5


def main() -> None:
    gc.disable()  # a third of the imports' time would go into collecting nothing
    import uvicorn
    from prefect.server.api.server import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on"))
    gc.freeze()
    gc.enable()

    def stop_with_the_parent() -> None:
        sys.stdin.read()
        server.should_exit = True
        threading.Event().wait(_STOP_SECONDS)
        os._exit(1)

    if sys.stdin.readline():
        threading.Thread(target=stop_with_the_parent, daemon=True).start()
        server.run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)  # tearing its modules down takes seconds


if __name__ == "__main__":
    main()
