"""A server for a sandbox to run on port 3000."""

import os

import websockets

# Like a dev server, it listens on the loopback alone. It answers with the headers that it got.
SERVER = """if True:
    import asyncio, json, sys
    from websockets.asyncio.server import serve

    async def answer(link, request):
        if request.path == "/events":
            link.transport.write(b"HTTP/1.1 200 OK\\r\\nContent-Type: text/event-stream\\r\\n\\r\\ndata: first\\n\\n")
            await asyncio.sleep(600)
        if "Upgrade" not in request.headers:
            return link.respond(200, json.dumps({"path": request.path, **request.headers}))

    async def echo(link):
        await link.send(link.request.headers["Host"])
        async for message in link:
            await link.send(message)

    async def main():
        async with serve(echo, sys.argv[1], 3000, process_request=answer, max_size=None, open_timeout=None):
            print("listening", flush=True)
            await asyncio.sleep(600)

    asyncio.run(main())
"""


def serving(box, address="127.0.0.1"):
    box.files.upload(os.path.dirname(websockets.__file__), "websockets", exclude=["*.pyc"])
    assert next(box.spawn(["python3", "-c", SERVER, address]).stream()).data == b"listening\n"
    return box
