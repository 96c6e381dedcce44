// Prints the body at a URL as it comes, or a WebSocket's echoes, fetched by undici.

const { EnvHttpProxyAgent, WebSocket, fetch, setGlobalDispatcher } = require("undici");

setGlobalDispatcher(new EnvHttpProxyAgent());

async function get(url) {
  const reply = await fetch(url, { headers: { authorization: `Bearer ${process.env.API_KEY}` } });
  for await (const piece of reply.body) process.stdout.write(piece);
  if (!reply.ok) throw new Error(`status ${reply.status}`);
}

function talk(url) {
  const socket = new WebSocket(url);
  socket.onopen = () => socket.send("one.");
  socket.onmessage = ({ data }) => {
    process.stdout.write(data);
    if (data === "one.") socket.send("two.");
    else socket.close();
  };
}

const url = process.argv[2];
if (url.startsWith("ws")) talk(url);
else get(url);
