package nfs4_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/iotest"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

var directories atomic.Int32

// conformance runs what must hold on any server, each part in a new directory.
func conformance(t *testing.T, client *nfs4.Client, block int) {
	t.Helper()
	for name, test := range map[string]func(*testing.T, *nfs4.FS){
		"io-fs": testIOFS, "names": testNames, "links": testLinks, "open": testOpen, "deep": testDeepPaths,
		"sizes":      func(t *testing.T, files *nfs4.FS) { testSizes(t, files, block) },
		"goroutines": func(t *testing.T, files *nfs4.FS) { testGoroutines(t, files, block) },
	} {
		t.Run(name, func(t *testing.T) {
			root, dir := client.FS(t.Context()), fmt.Sprint(strings.ReplaceAll(t.Name(), "/", " "), directories.Add(1))
			must.OK(t, root.Mkdir(dir, 0o755))
			test(t, must.Value(root.Dir(dir)))
		})
	}
	must.OK(t, client.Close())
}

func TestScriptedServer(t *testing.T) {
	for name, arrange := range map[string]func(*nfstest.Server){
		"plain":       func(*nfstest.Server) {},
		"stingy":      func(s *nfstest.Server) { s.Slots, s.MaxOps, s.MaxIO = 1, 8, 1001 },
		"delegations": func(s *nfstest.Server) { s.Delegate = true },
		"flapping": func(s *nfstest.Server) {
			s.After = func(_ uint32, n int) {
				if n%23 == 0 {
					s.Drop()
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			server := nfstest.New()
			arrange(server)
			conformance(t, dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock}), testBlock)
			if server.Held() != 0 {
				t.Errorf("the client left %d things on the server", server.Held())
			}
		})
	}
}

func TestSimulatedAdapter(t *testing.T) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		t.Run(strategy.String(), func(t *testing.T) {
			server := serveRDMA(t, nfstest.New(), nil)
			const block = 32 << 10
			client := dial(t, server.Addr().String(), &nfs4.Config{BlockSize: block, RDMA: rpcrdma.ClientConfig{Strategy: strategy}})
			testSmallTransfersAreInline(t, client)
			conformance(t, client, block)
		})
	}
}

func TestKernelServer(t *testing.T) {
	const block = 32 << 10
	for name, config := range map[string]nfs4.Config{
		"rdma": {BlockSize: block},
		"tcp":  {BlockSize: block, TCP: true},
	} {
		t.Run(name, func(t *testing.T) {
			rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
				conformance(t, dial(t, rdmatest.NFS(t).Device.Addr.String(), &config), block)
			})
		})
	}
}

func testSmallTransfersAreInline(t *testing.T, client *nfs4.Client) {
	stats, file := client.Transport().(*rpcrdma.Client).Stats, must.Value(client.FS(t.Context()).Create("small"))
	before, data := stats(), noise(3<<10)
	must.Value(file.WriteAt(data, 0))
	must.Value(file.ReadAt(data, 0))
	if after := stats(); after.Binds+after.Registrations != before.Binds+before.Registrations {
		t.Errorf("3 KiB needed chunks: %+v", after)
	}
	must.OK(t, file.Close())
}

func testIOFS(t *testing.T, files *nfs4.FS) {
	must.OK(t, errors.Join(files.Mkdir("dir", 0o755), files.Mkdir("dir/empty", 0o700), files.Mkdir("many", 0o755),
		files.WriteFile("empty", nil, 0o600), files.WriteFile("dir/naïve 文件.txt", []byte("hello"), 0o644),
		files.Symlink("dir/naïve 文件.txt", "link")))
	for i := range 9 {
		must.OK(t, files.WriteFile(fmt.Sprint("many/", i), noise(i), 0o644))
	}
	must.OK(t, fstest.TestFS(files, "empty", "dir/empty", "dir/naïve 文件.txt", "link", "many/8"))
}

func testSizes(t *testing.T, files *nfs4.FS, block int) {
	for _, size := range []int{0, 1, 3, 3564, 3565, 3900, 4093, 4096, 4097, block - 1, block, block + 1, 2 * block, 11*block + 5} {
		data := noise(size)
		must.OK(t, files.Put("put", iotest.DataErrReader(bytes.NewReader(data)), 0o644))
		if !bytes.Equal(must.Value(files.ReadFile("put")), data) {
			t.Fatalf("%d bytes differ after Put and Get", size)
		}
		file := must.Value(files.Create("at"))
		if n := must.Value(file.WriteAt(data, 7)); n != size {
			t.Fatalf("WriteAt wrote %d of %d bytes", n, size)
		}
		got := make([]byte, size+3*block)
		if n, err := file.ReadAt(got, 7); err != io.EOF || !bytes.Equal(got[:n], data) { // it must be bare
			t.Fatalf("ReadAt gave %d bytes for %d, or other ones, and %v", n, size, err)
		}
		var rest bytes.Buffer
		must.Value(file.Seek(7, io.SeekStart))
		if n := must.Value(file.WriteTo(&rest)); n != int64(size) || !bytes.Equal(rest.Bytes(), data) {
			t.Fatalf("WriteTo gave %d bytes for %d, or other ones", n, size)
		}
		must.OK(t, file.Close())
	}
}

func testGoroutines(t *testing.T, files *nfs4.FS, block int) {
	const writers = 8
	part := 2*block + 1
	data, shared := noise(writers*part), must.Value(files.Create("shared"))
	var running sync.WaitGroup
	for i := range writers {
		running.Go(func() {
			own := data[i*part:][:part]
			_, err := shared.WriteAt(own, int64(i*part))
			if err := errors.Join(err, shared.Sync(), files.WriteFile(fmt.Sprint(i), own, 0o644)); err != nil {
				t.Error(err)
			}
			if got, err := files.ReadFile(fmt.Sprint(i)); err != nil || !bytes.Equal(got, own) {
				t.Errorf("file %d differs: %v", i, err)
			}
		})
	}
	running.Wait()
	// Both ends of this copy use the slots and buffers of one client.
	twin := must.Value(files.Create("twin"))
	must.Value(io.Copy(twin, shared))
	must.OK(t, errors.Join(shared.Close(), twin.Close()))
	if !bytes.Equal(must.Value(files.ReadFile("twin")), data) {
		t.Error("the shared file differs")
	}
}

func testNames(t *testing.T, files *nfs4.FS) {
	const odd = "not UTF-8 \xff\n\\"
	must.OK(t, errors.Join(files.Mkdir("a", 0o777), files.Mkdir("b", 0o700), files.WriteFile("a/"+odd, []byte("1"), 0o466),
		files.WriteFile("b/old", []byte("2"), 0o644), files.Chmod("b", 0o750|fs.ModeSticky)))
	for name, want := range map[string]fs.FileMode{"a": fs.ModeDir | 0o777, "b": fs.ModeDir | fs.ModeSticky | 0o750, "a/" + odd: 0o466} {
		if got := must.Value(files.Stat(name)).Mode(); got != want {
			t.Errorf("%q has mode %v, want %v", name, got, want)
		}
	}
	must.Match(t, files.Mkdir("a", 0o755), fs.ErrExist)
	must.Match(t, files.Remove("a"), syscall.ENOTEMPTY)
	must.Match(t, files.Remove("none"), fs.ErrNotExist)
	must.Match(t, files.Mkdir("b/old/below", 0o755), syscall.ENOTDIR)
	must.Match(t, files.Rename("none", "a/none"), fs.ErrNotExist)
	for _, name := range []string{"", "/a", "a/", "../a", "a/./b", "a\x00"} {
		must.Match(t, files.Remove(name), fs.ErrInvalid)
	}
	if err := files.WriteFile("a", nil, 0o644); err == nil || len(must.Value(files.ReadDir("."))) != 2 {
		t.Errorf("putting a file over a directory gave %v, or left a file", err)
	}
	must.OK(t, errors.Join(files.Rename("a/"+odd, "b/old"), files.Remove("a")))
	if got := must.Value(files.ReadFile("b/old")); string(got) != "1" {
		t.Errorf("after the rename the file holds %q", got)
	}
}

func testLinks(t *testing.T, files *nfs4.FS) {
	long := strings.Repeat("x", 4095)
	must.OK(t, errors.Join(files.Mkdir("a", 0o755), files.Mkdir("a/b", 0o755), files.WriteFile("a/file", []byte("found"), 0o644)))
	for name, target := range map[string]string{
		"dir": "a/b/", "a/b/up": "../../dir/.././file", "loop": "loop", "absolute": "/a/file", "above": "../a", "dangling": "a/new", "long": long,
	} {
		must.OK(t, files.Symlink(target, name))
	}
	if string(must.Value(files.ReadFile("dir/up"))) != "found" || must.Value(files.Stat("dir/up")).Size() != 5 || must.Value(files.EvalSymlinks("dir/up")) != "a/file" ||
		must.Value(files.Lstat("dir/up")).Mode().Type() != fs.ModeSymlink || len(must.Value(files.ReadDir("dir"))) != 1 || must.Value(files.ReadLink("long")) != long {
		t.Error("a link leads to the wrong place")
	}
	_, err := files.Open("loop")
	must.Match(t, err, syscall.ELOOP)
	for _, name := range []string{"absolute", "above/file"} {
		if _, err := files.Stat(name); err == nil || !strings.Contains(err.Error(), "outside") {
			t.Errorf("%s gives %v", name, err)
		}
	}
	_, err = files.OpenFile("dangling", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	must.Match(t, err, fs.ErrExist)
	must.OK(t, must.Value(files.Create("dangling")).Close())
	must.OK(t, errors.Join(files.WriteFile("dir/up", noise(70000), 0o644), files.Rename("dir/up", "dir/moved"), files.Remove("dir")))
	if must.Value(files.Stat("a/new")).Size() != 0 || must.Value(files.Stat("a/file")).Size() != 5 || must.Value(files.Lstat("a/b/moved")).Size() != 70000 {
		t.Error("Put followed a link, or Create did not")
	}
}

func testOpen(t *testing.T, files *nfs4.FS) {
	must.OK(t, files.WriteFile("file", []byte("0123456789"), 0o640))
	reader, writer := must.Value(files.OpenFile("file", os.O_RDONLY, 0)), must.Value(files.OpenFile("file", os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o777))
	must.Value(writer.Seek(-2, io.SeekEnd))
	must.Value(writer.Write([]byte("abc")))
	must.Value(writer.ReadFrom(strings.NewReader("def")))
	must.OK(t, errors.Join(writer.Truncate(13), writer.Close()))
	must.OK(t, iotest.TestReader(reader, []byte("01234567abcde")))
	if info := must.Value(reader.Stat()); info.Mode() != 0o640 || info.Sys() != must.Value(files.Stat("file")).Sys() {
		t.Errorf("opening changed the file to %v", info)
	}
	failure := func(_ any, err error) error { return err }
	must.Match(t, failure(reader.Write(nil)), syscall.EBADF)
	must.Match(t, failure(reader.ReadAt(nil, -1)), fs.ErrInvalid)
	must.Match(t, failure(reader.ReadDir(0)), syscall.ENOTDIR)
	must.Match(t, failure(writer.Write(nil)), fs.ErrClosed)
	must.Match(t, writer.Close(), fs.ErrClosed)
	must.Match(t, failure(files.OpenFile("file", os.O_WRONLY|os.O_APPEND, 0)), errors.ErrUnsupported)
	must.Match(t, failure(files.OpenFile("none", os.O_WRONLY|os.O_TRUNC, 0)), fs.ErrNotExist)
	must.Match(t, failure(files.Create(".")), syscall.EISDIR)
	must.Match(t, failure(files.ReadFile(".")), syscall.EISDIR)
	must.OK(t, must.Value(files.OpenFile("file", os.O_WRONLY|os.O_TRUNC, 0)).Close())
	if must.Value(reader.Stat()).Size() != 0 {
		t.Error("O_TRUNC left data")
	}
	must.OK(t, reader.Close())
}

// The path has more elements than any COMPOUND has operations.
func testDeepPaths(t *testing.T, files *nfs4.FS) {
	path := "."
	for range 70 {
		path = strings.TrimPrefix(path+"/d", "./")
		must.OK(t, files.Mkdir(path, 0o755))
		must.OK(t, files.WriteFile(path+"/f", []byte(path), 0o644))
	}
	must.OK(t, files.Rename(path+"/f", path+"/g"))
	if got := must.Value(files.ReadFile(path + "/g")); string(got) != path {
		t.Errorf("got %q", got)
	}
}
