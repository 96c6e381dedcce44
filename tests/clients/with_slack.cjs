// Checks its token twice, through Slack's client. It leaves if it is told to wait for long.

const { WebClient } = require("@slack/web-api");
const { HttpsProxyAgent } = require("https-proxy-agent");
const twice = require("./twice.cjs");

const slack = new WebClient(process.env.API_KEY, {
  slackApiUrl: `${process.argv[2]}/api/`,
  agent: new HttpsProxyAgent(process.env.HTTPS_PROXY),
  logLevel: "error",
});
slack.on("rate_limited", (seconds) => {
  if (seconds > 60) {
    console.log(`rate_limited: ${Math.round(seconds / 60)} minutes`);
    process.exit();
  }
});
twice(async () => (await slack.auth.test()).user_id);
