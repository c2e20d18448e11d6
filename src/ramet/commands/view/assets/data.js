// Where the runs come from: the server, or the page itself when it is one file.

const stored = JSON.parse(document.getElementById("data").textContent);

async function get(name, query) {
  const response = await fetch(`api/${name}?${new URLSearchParams(query)}`);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

function pathTo(tree, index) {
  const path = [];
  for (let at = index; at != null; at = tree.turns[at].parent) path.push(at);
  return path.reverse();
}

function storedEpisodes({ run, only, env, outcome, text, cursor }) {
  const wanted = (row) => {
    const tree = stored.files[run][row.file].trees[row.line];
    if (env && tree.data.env !== env) return false;
    if (outcome && outcome !== row.outcome && outcome !== row.status) return false;
    const said = (turn) => [
      ...[...turn.inputs, ...turn.closing].map((message) => message.content),
      ...[turn.text, turn.error, turn.score?.reason],
    ];
    const texts = () => [tree.task, ...pathTo(tree, row.leaf).flatMap((at) => said(tree.turns[at]))];
    return !text || texts().some((each) => each?.toLowerCase().includes(text.toLowerCase()));
  };
  const names = stored.runs[run].files.filter((name) => !only || name === only);
  const rows = names.flatMap((name) => stored.files[run][name].rows).filter(wanted);
  const end = Number(cursor) + 100;
  return { rows: rows.slice(Number(cursor), end), cursor: end < rows.length ? String(end) : null };
}

const inPage = {
  runs: () => ({ runs: stored.runs }),
  episodes: storedEpisodes,
  tasks: ({ run, file }) => stored.files[run][file].tasks,
  tree({ run, file, line }) {
    const tree = stored.files[run]?.[file]?.trees[line];
    if (!tree) throw new Error("That episode is not in this file.");
    return tree;
  },
};

const load = async (name, query) => (stored ? inPage[name](query) : get(name, query));

let runs = [];
