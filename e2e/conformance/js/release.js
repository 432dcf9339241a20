// What a test varies from one release of the app to the next: see ../README.md.
const listed = (name, otherwise = "") => (process.env[name] ?? otherwise).split(",");

export const without = listed("WITHOUT");

export async function* order(ctx, { gate }) {
  for (const step of listed("STEPS", "reserve,wait,charge")) {
    if (step === "wait") {
      if ((yield ctx.waitForExternalEvent("item")) < 0) throw new Error("no such item");
    } else if (step === "timer") {
      yield ctx.createTimer(0);
    } else if (step === "slow") {
      try {
        yield ctx.callActivity(step, { start: 0, gate });
      } catch {
        yield ctx.callActivity(step, { start: 0, gate }); // The SDK has no retry policies.
      }
    } else {
      yield ctx.callActivity(step, { start: 0, gate });
    }
  }
  return "done";
}
