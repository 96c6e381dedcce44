// Prints the body at a URL, fetched by axios: as it comes if the URL is followed by `stream`.

const axios = require("axios");

const [url, stream] = process.argv.slice(2);
const headers = { authorization: `Bearer ${process.env.API_KEY}` };
axios.get(url, { headers, responseType: stream ?? "json" }).then(
  ({ data }) => (stream ? data.pipe(process.stdout) : process.stdout.write(data)),
  (error) => {
    console.error(error.message, error.response?.data.message);
    process.exitCode = 1;
  },
);
