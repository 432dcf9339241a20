// Every page of the dashboard. The server has the same paths, in `server.py`.
//
// `open(params)` returns what `main.js` draws: a `title`, a `poll` that is stopped when the page is
// left, and `view(overview)`. It may have an `id`, which tells two pages at one path apart, and
// `names`, the workflow names that Start workflow suggests.

import { InstancePage } from "./instance.js";
import { LimitsPage } from "./limits-page.js";
import { ListPage } from "./list.js";
import { OverviewPage } from "./overview.js";
import { SchedulePage, SchedulesPage } from "./schedules.js";

const list = new ListPage();
const openList = () => (list.arrive(), list);
const overview = new OverviewPage();
const openOverview = () => (overview.arrive(), overview);
const openInstance = ({ id }) => (id ? new InstancePage(id) : openList());
const openSchedule = ({ name }) => (name ? new SchedulePage(name) : new SchedulesPage({}));

/** The navigation has a link for each `section`, in this order, to the first page that names it. */
export const PAGES = [
  { path: "/overview", section: "Overview", open: openOverview },
  { path: "/", section: "Workflows", open: openList },
  { path: "/instance", section: "Workflows", open: openInstance },
  { path: "/schedules", section: "Schedules", open: (params) => new SchedulesPage(params) },
  { path: "/schedule", section: "Schedules", open: openSchedule },
  { path: "/limits", section: "Limits", open: (params) => new LimitsPage(params) },
];
