// The types that the page's own files share.

type Child = Node | string | false | null;

/** The parameters in the page's address. */
type View = Record<string, string>;

/** The one thing that a view or a row is about. */
type Subject = { provider?: string; account?: string; caller?: string; group?: string };

/** What a refresh gives each panel. */
interface Context {
  status: Status;
  view: View;
  subject: Subject;
  /** The words in the filter. */
  words: string[];
  /** The user has just asked for something, so a reply that is on its way may be out of date. */
  isUrgent: boolean;
}

/** A part of the page that loads its own data. */
interface Panel {
  element: Element;
  load(context: Context): Promise<void>;
}

/** A section of the page: one of the API's lists, as a table. */
interface List<Row> {
  /** The path under /v1/, and the member of its reply that holds the rows. */
  name: string;
  /** The path, if it differs from `name`. */
  path?: string;
  /** The section's id, if it differs from `name`. */
  id?: string;
  title: string;
  /** Shown when there are no rows. Without it, an empty section is hidden. */
  empty?(status: Status): string;
  /** All rows come in one reply, whose `next` belongs to another list. */
  isUnpaged?: boolean;
  query: Record<string, string>;
  /** Gives the rows of a list that needs no request of its own. */
  page?(context: Context, cursor: string | undefined): Page<Row>;
  /** A heading that ends in `#` marks a column of numbers. */
  columns: string[];
  /** Identifies a row, so that it keeps its elements and the focus across refreshes. */
  key(row: Row): string;
  cells(row: Row, status: Status): Child[];
  order?(a: Row, b: Row, words: string[]): number;
}

interface Page<Row> {
  rows: Row[];
  next: string | null;
  total?: number;
}

/** What a dialog asks. */
interface Question {
  title: string;
  note: string;
  fields?: Child[];
  /** The text of the button that confirms. */
  verb: string;
  act(): Promise<unknown>;
}

/** All that the usage panel shows. */
interface Report {
  table: Usage;
  /** `calls`, and each unit that was used. */
  units: string[];
  /** The one that is plotted. */
  unit: string;
  series: Series[];
  times: string[];
}

interface Series {
  name: string;
  values: number[];
}
