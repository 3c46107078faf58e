//go:build linux

package nfs

import (
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

var trees = flag.Uint64("trees", 12, "the number of random trees that nfscp and cp each copy in eight ways")

// The deliberate differences from cp. docs/nfs.md lists them.
const (
	notReplaced   = "a file is not replaced, since its access or its directory forbids a new one"
	otherGroup    = "a group with no rights of its own is not kept"
	noSpecialBits = "a replaced file loses its setuid, setgid and sticky bits"
	linkReplaced  = "a link in the destination is replaced"
	sourcesBits   = "with -a the setuid, setgid and sticky bits are the source's, but for the first two with another owner"
	newGroup      = "with -a a link keeps its group without its owner, and a file whose group cannot be kept gets that of a new one"
	notEntered    = "a directory that its owner may not search is left as it is"
	same          = "the same"
)

func TestLikeCp(t *testing.T) {
	s, totals := newSite(t), map[string]int{}
	defer unix.Umask(unix.Umask(0))
	for seed := range *trees {
		for way := range uint64(8) {
			c := comparison{site: s, who: []*syscall.Credential{asUser, asRoot}[way%2], upload: way/2%2 == 0, flag: []string{"-r", "-a"}[way/4], totals: totals}
			t.Run(fmt.Sprintf("tree %d, user %d, upload %v, %s", seed, c.who.Uid, c.upload, c.flag), func(t *testing.T) {
				c.run(t, generator{Rand: rand.New(rand.NewPCG(seed, way)), noACLs: c.flag == "-a"}) // cp -a copies those
			})
		}
	}
	if t.Log(totals); totals[same] < 10*int(*trees) || totals["replaced"] < int(*trees) {
		t.Error("the trees are too simple to prove much")
	}
}

// comparison copies one tree with cp and with nfscp, each into a twin destination.
type comparison struct {
	*site
	who    *syscall.Credential
	upload bool
	flag   string
	totals map[string]int

	source, before, cp, nfscp map[string]state
}

func (c *comparison) run(t *testing.T, g generator) {
	source, parent := g.node(fs.ModeDir), &node{kind: fs.ModeDir, mode: 0o777, modified: made, children: map[string]*node{}}
	source.mode |= 0o555
	var dest *node
	if g.IntN(4) > 0 {
		dest = g.node(fs.ModeDir)
		dest.uid, dest.mode = user, dest.mode|0o500
		parent.children["tree"] = dest
	}
	g.fill(source, dest, 0)
	from, to, args := c.data, c.export, []string{c.flag, "tree", c.url + "nfscp"}
	if !c.upload {
		from, to, args = c.export, c.data, []string{c.flag, c.url + "tree", "nfscp"}
	}
	for path, n := range map[string]*node{from + "/tree": source, to + "/cp": parent, to + "/nfscp": parent} {
		n.make(t, path)
		defer os.RemoveAll(path) //nolint:errcheck // the next make would fail
	}
	c.source, c.before = snapshot(t, from+"/tree"), snapshot(t, to+"/cp")

	unix.Umask(oneOf(g, 0o022, 0o022, 0o002, 0o077, 0))
	// The path to the jail is root's alone, so cp gets its directories as descriptors.
	cp, ours := exec.Command("cp", c.flag, "/proc/self/fd/3/tree", "/proc/self/fd/4/cp"), c.site.nfscp(args...)
	cp.SysProcAttr, ours.SysProcAttr.Credential = &syscall.SysProcAttr{Credential: c.who}, c.who
	for _, dir := range []string{from, to} {
		file := must.Value(os.Open(dir))
		defer file.Close()
		cp.ExtraFiles = append(cp.ExtraFiles, file)
	}
	cpSaid, cpErr := cp.CombinedOutput()
	ourErr := ours.Run()
	c.cp, c.nfscp = snapshot(t, to+"/cp"), snapshot(t, to+"/nfscp")

	seen := map[string]bool{}
	for _, path := range slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(c.cp)), maps.Keys(c.nfscp))))) {
		verdict := c.judge(path)
		if verdict == "" {
			t.Errorf("%s\nsource %v\nbefore %v\ncp     %v\nnfscp  %v\nin     %v", path, c.sourceOf(path), c.before[path], c.cp[path], c.nfscp[path], c.before[filepath.Dir(path)])
		}
		seen[verdict] = true
		c.totals[verdict]++
		if old, existed := c.before[path]; existed && old.kind.IsRegular() && old.data != c.nfscp[path].data {
			c.totals["replaced"]++
		}
	}
	if fails := cpErr != nil || seen[notReplaced]; (ourErr != nil) != fails && (ourErr != nil || !seen[linkReplaced] || seen[notReplaced]) && !c.refusedTheSame() {
		t.Errorf("cp gave %v, and nfscp %v", cpErr, ourErr)
	}
	if t.Failed() {
		t.Logf("cp:\n%s\nnfscp:\n%s", cpSaid, &ours.stderr)
	}
}

func (c *comparison) sourceOf(path string) state {
	return c.source[must.Value(filepath.Rel("tree", path))]
}

// refusedTheSame tells whether nfscp may have refused a file that held the source's
// data already, which no state shows.
func (c *comparison) refusedTheSame() bool {
	for path, old := range c.before {
		if source, copied := c.source[must.Value(filepath.Rel("tree", path))]; copied && old.kind.IsRegular() && source.data == old.data && c.mayRefuse(path) {
			return true
		}
	}
	return false
}

// judge names the way in which the two results differ, or returns "" for a wrong one.
func (c *comparison) judge(path string) string {
	old, existed := c.before[path]
	theirs, byCp := c.cp[path]
	ours, byUs := c.nfscp[path]
	replaced := existed && old.kind.IsRegular() && byUs
	if ours.rights == theirs.rights && replaced {
		ours.hasACL = theirs.hasACL // a server may store the same rights in another form
	}
	// A temporary file changes its directory's time, unless that is set afterwards.
	if ours.kind.IsDir() && ours.modified == 0 && theirs.modified == old.modified && (c.flag == "-r" || c.who != asRoot && old.uid != user) {
		ours.modified = theirs.modified
	}
	switch {
	case byUs != byCp:
		return ""
	case ours == theirs:
		return same
	case replaced && c.nfscp[path] == old && c.mayRefuse(path):
		return notReplaced
	case existed && old.kind == fs.ModeSymlink && theirs == old && ours.kind.IsRegular() && ours.data == c.sourceOf(path).data:
		return linkReplaced
	case c.flag == "-a" && c.who != asRoot && old.kind.IsDir() && old.mode&unix.S_IXUSR == 0 && ours == old:
		return notEntered
	}
	verdict := ""
	if source := c.sourceOf(path); c.flag == "-a" && c.who != asRoot && ours.gid != theirs.gid &&
		(replaced && source.gid == farGroup || ours.kind == fs.ModeSymlink && ours.gid == source.gid) {
		verdict, ours.gid, ours.rights = newGroup, theirs.gid, theirs.rights
	}
	if source := c.sourceOf(path); c.flag == "-a" && ours.mode != theirs.mode && ours.mode&0o777 == theirs.mode&0o777 {
		if ours.uid != source.uid || ours.gid != source.gid {
			source.mode &^= unix.S_ISUID | unix.S_ISGID
		}
		if ours.mode == source.mode {
			verdict, ours.mode = sourcesBits, theirs.mode
		}
	} else if replaced && ours.mode != theirs.mode && ours.mode == theirs.mode&0o777 {
		verdict, ours.mode = noSpecialBits, theirs.mode
	}
	if replaced && c.who != asRoot && old.gid == farGroup && ours.gid != old.gid {
		verdict, ours.gid = otherGroup, theirs.gid
	}
	if ours != theirs {
		return ""
	}
	return verdict
}

// mayRefuse tells whether the user cannot make a new file with an old one's access.
func (c *comparison) mayRefuse(path string) bool {
	old, dir := c.before[path], c.before[filepath.Dir(path)]
	groupMatters := old.hasACL || old.mode>>3&7 != old.mode&7
	closed := !dir.userMayCreate && (dir.uid != user || dir.mode&unix.S_ISGID != 0)
	return c.who != asRoot && (old.uid != user || old.gid == farGroup && groupMatters || closed)
}
