"""Adds to a key of its own for ever, and prints each total with what it may be."""

import json
import socket
import struct
import sys
import time

from stores.clients import GREETING, receive, request

ADD = 4
port, key = int(sys.argv[1]), sys.argv[2].encode()
least = most = 1
while True:
    began = time.monotonic()
    try:
        with socket.create_connection(("127.0.0.1", port)) as store:
            store.sendall(GREETING)
            while True:
                began, most = time.monotonic(), most + 1
                store.sendall(request(ADD, key, 1))
                (total,) = struct.unpack("<q", receive(store, 8))
                print(json.dumps({"total": total, "least": least, "most": most - 1}))
                least = total + 1
                time.sleep(0.02)
    except (OSError, struct.error) as error:
        print(json.dumps({"began": began, "error": str(error)}))
        time.sleep(0.2)
