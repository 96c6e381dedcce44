// Makes a customer twice, through Stripe's SDK for Node.

const { HttpsProxyAgent } = require("https-proxy-agent");
const Stripe = require("stripe");
const twice = require("./twice.cjs");

const { hostname, port } = new URL(process.argv[2]);
const stripe = new Stripe(process.env.API_KEY, {
  host: hostname,
  port,
  httpAgent: new HttpsProxyAgent(process.env.HTTPS_PROXY),
});
twice(async () => (await stripe.customers.create()).id);
