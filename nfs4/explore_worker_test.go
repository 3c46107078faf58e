package nfs4_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// sharedName is a file of which each worker writes its own part.
const sharedName = "shared"

// worker makes one call after the other, on two names of its own and on the shared
// file. It tells files apart by the server's nodes.
type worker struct {
	*world
	id        int
	names     [2]string
	nodes     map[string]*nfstest.Node // what each name leads to
	files     map[*nfstest.Node]*modelFile
	open      []*openFile
	writes    int
	leftovers []string
}

type openFile struct {
	*nfs4.File
	node   *nfstest.Node
	stable bool
	ctx    context.Context
	cancel func()
}

func newWorker(w *world, id int) *worker {
	shared := w.server.Find(sharedName)
	return &worker{
		world: w, id: id, names: [2]string{fmt.Sprint("a", id), fmt.Sprint("dir/b", id)},
		nodes: map[string]*nfstest.Node{sharedName: shared},
		files: map[*nfstest.Node]*modelFile{shared: newModelFile(id*maxFileSize, maxFileSize)},
	}
}

func (w *worker) work() {
	onName := []func(name string){w.openName, w.openName, w.put, w.remove, w.rename, w.get}
	onFile := []func(*openFile){w.write, w.write, w.write, w.write, w.truncate, w.read, w.sync, w.close}
	for range w.steps {
		if w.Failed() || w.closing.Load() {
			break
		}
		if len(w.open) == 0 || w.n(3) == 0 {
			onName[w.n(len(onName))](w.names[w.n(2)])
		} else {
			onFile[w.n(len(onFile))](w.open[w.n(len(w.open))])
		}
		if w.maybeStrike(20); w.n(40) == 0 && !w.closes {
			time.Sleep(w.duration(time.Minute))
		}
	}
	for len(w.open) > 0 {
		w.close(w.open[0])
	}
}

// call runs one call, and may cancel it meanwhile. An error must have a cause.
func (w *worker) call(ctx context.Context, cancel func(), what string, run func() error, expected ...error) error {
	if w.cancels && w.n(6) == 0 {
		defer time.AfterFunc(w.duration(30*time.Millisecond), cancel).Stop()
	}
	w.Tell("begins", w.id, what)
	w.calls[w.id].stop.Store(&cancel)
	err := run()
	w.calls[w.id].stop.Store(nil)
	w.Tell("ends", w.id, what, err)
	if leftover, ok := errors.AsType[*nfs4.LeftoverError](err); ok {
		w.leftovers = append(w.leftovers, leftover.Name)
	}
	switch {
	case err == nil, slices.ContainsFunc(expected, func(target error) bool { return errors.Is(err, target) }):
	case ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, oncrpc.ErrOutcomeUnknown)):
	case w.closing.Load() && (errors.Is(err, nfs4.ErrClosed) || errors.Is(err, oncrpc.ErrOutcomeUnknown)):
	case w.diskErrors && errors.Is(err, nfs4.ErrWriteLost) && errors.Is(err, syscall.EIO):
		w.Tell("write lost")
	default:
		w.Fail("%s: %v", what, err)
	}
	return err
}

// byName is call for one with a context of its own.
func (w *worker) byName(what string, run func(*nfs4.FS) error, expected ...error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	return w.call(ctx, cancel, what, func() error { return run(w.client.FS(ctx)) }, expected...)
}

// ifAbsent returns the errors of a call that needs name.
func (w *worker) ifAbsent(name string, others ...error) []error {
	if w.nodes[name] == nil {
		return append(others, fs.ErrNotExist)
	}
	return others
}

// settle tells whether a change of names has happened, given that name then leads
// to another node. After an unknown outcome, the next call on name must show it for good.
func (w *worker) settle(err error, name string) (happened bool) {
	unknown := errors.Is(err, oncrpc.ErrOutcomeUnknown)
	if unknown {
		w.Tell("outcome unknown")
		if _, err := w.client.FS(context.Background()).Lstat(name); errors.Is(err, nfs4.ErrClosed) {
			w.nodes = nil // the names are past knowing
		}
	}
	if w.nodes == nil {
		return false
	}
	if happened = w.server.Find(name) != w.nodes[name]; happened != (err == nil) && !unknown {
		w.Fail("%s has changed: %v, after the error %v", name, happened, err)
	}
	return happened
}

func (w *worker) put(name string) {
	size := w.n(maxFileSize >> w.n(5))
	w.writes++
	data := struct{ io.Reader }{bytes.NewReader(pattern(w.writes, 0, size))} // it cannot seek
	options := [...]nfs4.PutOptions{
		{Perm: 0o644}, {Perm: 0o644, New: true}, {Perm: 0o644, SparseSize: int64(w.n(maxFileSize))},
		{Attributes: &nfs4.Attributes{Mode: 0o644, Owner: [...]string{nfstest.Caller, "another"}[w.n(2)], Modified: time.Now()}},
	}[w.n(4)]
	err := w.byName(fmt.Sprint("put ", name, " ", size), func(files *nfs4.FS) error { return files.PutWith(name, data, options) })
	if w.settle(err, name) {
		file := newModelFile(0, 0)
		file.write(w.writes, 0, size, true, true)
		w.nodes[name] = w.server.Find(name)
		w.files[w.nodes[name]] = file
	}
}

func (w *worker) remove(name string) {
	err := w.byName("remove "+name, func(files *nfs4.FS) error { return files.Remove(name) }, w.ifAbsent(name, oncrpc.ErrOutcomeUnknown)...)
	if errors.Is(err, oncrpc.ErrOutcomeUnknown) && w.n(2) == 0 && !w.closes {
		// With no look in between, the removal must still not take the next file.
		w.Tell("replaces", w.id, name)
		if err := w.client.FS(context.Background()).PutNew(name, bytes.NewReader(nil), 0o644); err != nil {
			w.Fail("put %s: %v", name, err)
		}
		w.nodes[name] = w.server.Find(name)
		w.files[w.nodes[name]] = newModelFile(0, 0)
	} else if w.settle(err, name) {
		delete(w.nodes, name)
	}
}

func (w *worker) rename(from string) {
	to := w.names[1-slices.Index(w.names[:], from)]
	err := w.byName("rename "+from, func(files *nfs4.FS) error { return files.Rename(from, to) }, w.ifAbsent(from, oncrpc.ErrOutcomeUnknown)...)
	if w.settle(err, from) {
		w.nodes[to] = w.nodes[from]
		delete(w.nodes, from)
	}
}

func (w *worker) get(name string) {
	var data bytes.Buffer
	// Data that is written again after a restart changes the file too.
	err := w.byName("get "+name, func(files *nfs4.FS) error { return files.Get(name, &data) }, w.ifAbsent(name, nfs4.ErrChanged)...)
	if err == nil {
		w.checkRead(w.nodes[name], data.Bytes())
	}
}

func (w *worker) checkRead(node *nfstest.Node, data []byte) {
	may := &w.files[node].visible
	if w.diskErrors { // a loss shows only at the next write or sync
		may = &w.files[node].durable
	}
	if err := may.check(data); err != nil {
		w.Fail("worker %d has read a file: %v", w.id, err)
	}
}

func (w *worker) openName(name string) {
	flag := os.O_RDWR | []int{os.O_CREATE, os.O_CREATE, os.O_CREATE | os.O_TRUNC, os.O_CREATE | os.O_SYNC}[w.n(4)]
	if w.n(3) == 0 {
		name, flag = sharedName, flag&^(os.O_TRUNC|os.O_CREATE)
	}
	w.openAs(name, flag)
}

func (w *worker) openAs(name string, flag int) {
	if old := w.files[w.nodes[name]]; old != nil && flag&os.O_TRUNC != 0 {
		old.truncate(0, false)
	}
	f := &openFile{stable: flag&os.O_SYNC != 0}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	err := w.call(f.ctx, f.cancel, fmt.Sprintf("open %s %#x", name, flag), func() (err error) {
		f.File, err = w.client.FS(f.ctx).OpenFile(name, flag, 0o644)
		return err
	})
	if err != nil { // it may have made the file
		f.cancel()
		w.settle(oncrpc.ErrOutcomeUnknown, name)
	}
	if f.node = w.server.Find(name); w.nodes == nil || f.node == nil {
		return
	}
	if w.nodes[name] == nil {
		w.nodes[name], w.files[f.node] = f.node, newModelFile(0, 0)
	}
	if w.nodes[name] != f.node {
		w.Fail("%s is another file than it should be", name)
		return
	}
	if w.diskErrors { // this File will not report an earlier loss
		w.files[f.node].lost()
	}
	if flag&os.O_TRUNC != 0 && err == nil {
		w.files[f.node].truncate(0, true)
	}
	if err == nil {
		w.open = append(w.open, f)
	}
}

// onFile is call for an open file. A File whose context has ended is often closed at once.
func (w *worker) onFile(f *openFile, what string, run func() error, then func(file *modelFile, acknowledged bool)) error {
	err := w.call(f.ctx, f.cancel, fmt.Sprint(what, " ", f.Name()), run)
	if then(w.files[f.node], err == nil); errors.Is(err, nfs4.ErrWriteLost) {
		w.files[f.node].lost()
	}
	if err != nil && slices.Contains(w.open, f) && w.n(2) == 0 {
		w.close(f)
	}
	return err
}

func (w *worker) write(f *openFile) {
	offset := w.n(maxFileSize >> w.n(4))
	size := w.n((maxFileSize-offset)>>w.n(4) + 1)
	if w.writeAt(f, offset, size) != nil && w.n(2) == 0 && !w.closing.Load() {
		// A program tries again with a new context, and other data shows which came last.
		before := len(w.open)
		if name := w.nameOf(f.node); name != "" {
			w.openAs(name, os.O_RDWR)
		}
		if len(w.open) > before {
			_ = w.writeAt(w.open[before], offset, size)
		}
	}
}

func (w *worker) nameOf(node *nfstest.Node) string {
	for name, named := range w.nodes {
		if named == node {
			return name
		}
	}
	return ""
}

func (w *worker) writeAt(f *openFile, offset, size int) error {
	w.writes++
	data, at, streams := pattern(w.writes, offset, size), int64(w.files[f.node].base+offset), w.n(3) == 0
	return w.onFile(f, fmt.Sprint("write ", w.writes, ": ", size, " at ", offset), func() (err error) {
		defer clear(data) // it is the caller's again
		if !streams {
			_, err = f.WriteAt(data, at)
		} else if _, err = f.Seek(at, io.SeekStart); err == nil {
			_, err = f.ReadFrom(bytes.NewReader(data))
		}
		return err
	}, func(file *modelFile, acknowledged bool) { file.write(w.writes, offset, size, acknowledged, f.stable) })
}

func (w *worker) truncate(f *openFile) {
	if size := w.n(maxFileSize >> w.n(12)); f.Name() != sharedName {
		_ = w.onFile(f, fmt.Sprint("truncate to ", size), func() error { return f.Truncate(int64(size)) },
			func(file *modelFile, acknowledged bool) { file.truncate(size, acknowledged) })
	}
}

func (w *worker) read(f *openFile) {
	data := make([]byte, maxFileSize)
	_ = w.onFile(f, "read", func() error {
		n, err := w.readAll(f, data)
		if data = data[:n]; err == io.EOF {
			return nil
		}
		return err
	}, func(_ *modelFile, acknowledged bool) {
		if acknowledged {
			w.checkRead(f.node, data)
		}
	})
}

// readAll reads at once, or in pieces that are then read ahead.
func (w *worker) readAll(f *openFile, data []byte) (n int, err error) {
	base := int64(w.files[f.node].base)
	if w.n(2) == 0 {
		return f.ReadAt(data, base)
	}
	_, err = f.Seek(base, io.SeekStart)
	for piece := 1 + w.n(len(data)/8); err == nil && n < len(data); {
		var more int
		more, err = f.Read(data[n:min(len(data), n+max(piece, 64))])
		n += more
	}
	return n, err
}

func (w *worker) sync(f *openFile) {
	_ = w.onFile(f, "sync", f.Sync, func(file *modelFile, acknowledged bool) {
		if acknowledged {
			file.synced()
			w.checkDurable(f.node)
		}
	})
}

func (w *worker) close(f *openFile) {
	defer f.cancel()
	w.open = slices.DeleteFunc(w.open, func(other *openFile) bool { return other == f })
	_ = w.onFile(f, "close", f.Close, func(file *modelFile, acknowledged bool) {
		if acknowledged {
			file.synced()
			w.checkDurable(f.node)
		} else {
			file.lost()
		}
	})
}

func (w *worker) checkDurable(node *nfstest.Node) {
	file, data := w.files[node], w.server.Committed(node)
	if node == w.server.Find(sharedName) {
		data = data[file.base:][:maxFileSize]
	}
	if err := file.durable.check(data); err != nil {
		w.Fail("a crash would spoil a file of worker %d: %v", w.id, err)
	}
}

// checkAtEnd runs when the server has ended every call, however late.
func (w *worker) checkAtEnd() {
	for node := range w.files {
		w.checkDurable(node)
	}
	for _, name := range w.names {
		if w.nodes != nil && w.server.Find(name) != w.nodes[name] {
			w.Fail("at the end %s is another file than it should be", name)
		}
	}
}
