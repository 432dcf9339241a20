package conformance;

import conformance.Activities.Step;
import io.dapr.durabletask.Task;
import io.dapr.workflows.WorkflowContext;
import io.dapr.workflows.WorkflowStub;
import io.dapr.workflows.WorkflowTaskOptions;
import io.dapr.workflows.WorkflowTaskRetryPolicy;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;

final class Workflows {
  static final Map<String, WorkflowStub> ALL = Map.ofEntries(
      Map.entry("chain", Workflows::chain),
      Map.entry("fanOut", Workflows::fanOut),
      Map.entry("nap", Workflows::nap),
      Map.entry("collect", Workflows::collect),
      Map.entry("relay", Workflows::relay),
      Map.entry("parent", Workflows::parent),
      Map.entry("doomed", Workflows::doomed),
      Map.entry("retry", Workflows::retry),
      Map.entry("echo", Workflows::echo),
      Map.entry("hoard", Workflows::hoard),
      Map.entry("heed", Workflows::heed),
      Map.entry("order", Release::order));

  /** The input of most workflows. Each reads the fields that it needs. */
  static final class Job {
    public int start;
    public int count;
    public int size;
    public String gate;
    public String child;
    public List<Integer> seen = new ArrayList<>();

    Step step(int index, int value) {
      return new Step(value, index >= count / 2 ? gate : null);
    }
  }

  private static void chain(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    int value = job.start;
    for (int index = 0; index < job.count; index++) {
      value = ctx.callActivity("increment", job.step(index, value), Integer.class).await();
    }
    ctx.complete(value);
  }

  private static void fanOut(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    List<Task<Integer>> tasks = new ArrayList<>();
    for (int index = 0; index < job.count; index++) {
      tasks.add(ctx.callActivity("increment", job.step(index, index), Integer.class));
    }
    ctx.complete(ctx.allOf(tasks).await());
  }

  private static void nap(WorkflowContext ctx) {
    Instant began = ctx.getCurrentInstant();
    ctx.createTimer(Duration.ofSeconds(ctx.getInput(int.class))).await();
    ctx.complete(Duration.between(began, ctx.getCurrentInstant()).toMillis());
  }

  private static void collect(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    while (job.seen.size() < job.count) {
      job.seen.add(ctx.waitForExternalEvent("item", Integer.class).await());
    }
    ctx.complete(job.seen);
  }

  private static void relay(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    job.seen.add(ctx.waitForExternalEvent("item", Integer.class).await());
    if (job.seen.size() == job.count) {
      ctx.complete(job.seen);
    } else {
      ctx.continueAsNew(job);
    }
  }

  private static void parent(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    ctx.complete(ctx.callChildWorkflow(job.child, job, Object.class).await());
  }

  private static void doomed(WorkflowContext ctx) {
    ctx.callActivity("refuse").await();
  }

  private static void retry(WorkflowContext ctx) {
    WorkflowTaskRetryPolicy policy = WorkflowTaskRetryPolicy.newBuilder()
        .setMaxNumberOfAttempts(3)
        .setFirstRetryInterval(Duration.ofMillis(100))
        .build();
    ctx.complete(
        ctx.callActivity("flaky", null, new WorkflowTaskOptions(policy), Integer.class).await());
  }

  private static void echo(WorkflowContext ctx) {
    ctx.complete(ctx.callActivity("repeat", ctx.getInput(String.class), String.class).await());
  }

  private static void hoard(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    int total = 0;
    for (int step = 0; step < job.count; step++) {
      total += ctx.callActivity("fill", job.size, String.class).await().length();
    }
    ctx.complete(total);
  }

  private static void heed(WorkflowContext ctx) {
    BooleanSupplier suggested = Suggestion.watch(ctx);
    Job job = ctx.getInput(Job.class);
    for (int step = job.start + 1; step <= job.count; step++) {
      ctx.callActivity("fill", job.size, String.class).await();
      // Asked twice, because the answer has to stay true.
      if (suggested.getAsBoolean() && suggested.getAsBoolean()) {
        job.start = step;
        job.seen.add(step);
        ctx.continueAsNew(job);
        return;
      }
    }
    ctx.complete(job.seen);
  }
}
