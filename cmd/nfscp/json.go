package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"time"
	"unicode/utf8"

	"github.com/verbena-rdma/verbena/cmd/nfscp/internal/copier"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/filemode"
)

// record is one line of --json.
type record map[string]any

// with adds a name. JSON cannot hold one that is not UTF-8, so that also comes in base64.
func (r record) with(key, name string) record {
	if r[key] = name; !utf8.ValidString(name) {
		r[key+"_base64"] = []byte(name)
	}
	return r
}

func (r record) String() string {
	line, _ := json.Marshal(r) // it holds only strings, numbers and booleans
	return string(line)
}

func entryRecord(e copier.Entry) record {
	kind := map[fs.FileMode]string{0: "file", fs.ModeDir: "directory", fs.ModeSymlink: "link"}[e.Info.Mode().Type()]
	r := record{
		"event": "entry", "type": cmp.Or(kind, "other"), "size": e.Info.Size(), "mode": fmt.Sprintf("%04o", filemode.Bits(e.Info.Mode())),
		"owner": e.Owner, "group": e.Group, "modified": e.Info.ModTime().UTC().Format(time.RFC3339Nano),
	}
	if e.Target != "" {
		r.with("target", e.Target)
	}
	return r.with("path", e.Path)
}

func errorRecord(err error) record {
	r := record{"event": "error", "message": cli.Line(err)}
	if name, known := copier.FileOf(err); known {
		r.with("path", name)
	}
	return r
}
