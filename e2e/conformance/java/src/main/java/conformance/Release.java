package conformance;

import conformance.Activities.Step;
import conformance.Workflows.Job;
import io.dapr.durabletask.TaskOrchestrationContext;
import io.dapr.workflows.WorkflowContext;
import io.dapr.workflows.WorkflowTaskOptions;
import io.dapr.workflows.WorkflowTaskRetryPolicy;
import java.lang.reflect.Field;
import java.time.Duration;
import java.util.List;

/** What a test varies from one release of the app to the next: see ../README.md. */
final class Release {
  static final List<String> WITHOUT = listed("WITHOUT", "");
  private static final List<String> STEPS = listed("STEPS", "reserve,wait,charge");

  static void order(WorkflowContext ctx) {
    Job job = ctx.getInput(Job.class);
    STEPS.forEach(step -> take(ctx, step, job));
    ctx.complete("done");
  }

  private static void take(WorkflowContext ctx, String step, Job job) {
    Step input = new Step(0, job.gate);
    switch (step) {
      case "wait" -> {
        if (ctx.waitForExternalEvent("item", Integer.class).await() < 0) {
          throw new IllegalArgumentException("no such item");
        }
      }
      case "timer" -> ctx.createTimer(Duration.ofMillis(1)).await();
      case "slow" -> {
        WorkflowTaskRetryPolicy policy = WorkflowTaskRetryPolicy.newBuilder()
            .setMaxNumberOfAttempts(5)
            .setFirstRetryInterval(Duration.ofMillis(100))
            .build();
        ctx.callActivity(step, input, new WorkflowTaskOptions(policy), Integer.class).await();
      }
      case "send" -> lowLevel(ctx).sendEvent(job.child, "item", 7);
      default -> {
        if (step.startsWith("patch")) {
          if (ctx.isPatched(step) && step.startsWith("patched-")) {
            take(ctx, step.substring("patched-".length()), job);
          }
        } else {
          ctx.callActivity(step, input, Integer.class).await();
        }
      }
    }
  }

  /** Only the context that Dapr's wraps has sendEvent. */
  private static TaskOrchestrationContext lowLevel(WorkflowContext ctx) {
    try {
      Field inner = ctx.getClass().getDeclaredField("innerContext");
      inner.setAccessible(true);
      return (TaskOrchestrationContext) inner.get(ctx);
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }

  private static List<String> listed(String variable, String otherwise) {
    return List.of(System.getenv().getOrDefault(variable, otherwise).split(","));
  }
}
