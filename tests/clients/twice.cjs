// Makes a call twice, and prints its result or its error each time.

module.exports = async (call) => {
  for (let turn = 0; turn < 2; turn++) {
    console.log(await call().catch((error) => error.message));
  }
};
