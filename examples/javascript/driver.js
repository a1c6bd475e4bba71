// A driver in JavaScript: one JSON object a line in, one out. Log with console.error.
let left;

const calls = {
  start: () => ({ fingerprint: "countdown 1" }),
  reset: ({ instance }) => {
    left = 3 + (instance.seed % 400);
    return { observation: `Reach exactly 0 from ${left}.`, action_schema: legal(), state: left };
  },
  step: ({ action }) => {
    left -= action;
    return { observation: `${left} left.`, done: left === 0, success: left === 0, action_schema: legal() };
  },
  close: () => ({}),
};

function legal() {
  return { type: "integer", minimum: 1, maximum: Math.max(1, Math.min(left, 100)), description: "What to take away." };
}

require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const request = JSON.parse(line);
    console.log(JSON.stringify(calls[request.call](request)));
  });
