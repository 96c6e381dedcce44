// Asks for a contact twice, through HubSpot's client.

const { Client } = require("@hubspot/api-client");
const { HttpsProxyAgent } = require("https-proxy-agent");
const twice = require("./twice.cjs");

require("node:https").globalAgent = new HttpsProxyAgent(process.env.HTTPS_PROXY);

const hubspot = new Client({
  basePath: process.argv[2],
  accessToken: process.env.API_KEY,
  numberOfApiCallRetries: 2,
});
twice(async () => (await hubspot.crm.contacts.basicApi.getById("1")).id);
