// Asks for the user twice, through Octokit with its throttling plug-in.

const { EnvHttpProxyAgent, setGlobalDispatcher } = require("undici");
const twice = require("./twice.cjs");

setGlobalDispatcher(new EnvHttpProxyAgent());

// These packages are ES modules, which do not look in NODE_PATH.
const load = (name) => import(`${process.env.NODE_PATH}/@octokit/${name}`);

async function main() {
  const { Octokit } = await load("core/dist-src/index.js");
  const { throttling } = await load("plugin-throttling/dist-bundle/index.js");
  const octokit = new (Octokit.plugin(throttling))({
    baseUrl: process.argv[2],
    auth: process.env.API_KEY,
    throttle: {
      onRateLimit: (seconds) => console.log(`onRateLimit: ${Math.round(seconds / 60)} minutes`),
      onSecondaryRateLimit: () => console.log("onSecondaryRateLimit"),
    },
  });
  await twice(async () => (await octokit.request("GET /user")).data.login);
}

main();
