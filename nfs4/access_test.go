package nfs4_test

import (
	"bytes"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
)

func TestPutKeepsTheAccessOfTheOldFile(t *testing.T) {
	const read, write = 0x1, 0x6
	named := func(rights uint32) []nfstest.ACE { return []nfstest.ACE{{Rights: rights, Who: "1003"}} }
	type access struct {
		mode         uint32
		owner, group string
		acl          []nfstest.ACE
	}
	for name, test := range map[string]struct {
		old, want access
		perm      fs.FileMode
		refused   bool
	}{
		"private":                      {old: access{mode: 0o600}, perm: 0o644, want: access{mode: 0o600}},
		"made private":                 {old: access{mode: 0o644}, perm: 0o600, want: access{mode: 0o600}},
		"owner and group":              {old: access{0o640, "ours", "ours", nil}, perm: 0o666, want: access{0o640, "ours", "ours", nil}},
		"ACL":                          {old: access{mode: 0o660, acl: named(read | write)}, perm: 0o666, want: access{mode: 0o660, acl: named(read | write)}},
		"ACL, narrowed":                {old: access{mode: 0o660, acl: named(read | write)}, perm: 0o644, want: access{mode: 0o640, acl: named(read)}},
		"a group that changes nothing": {old: access{mode: 0o644, group: "theirs"}, perm: 0o644, want: access{mode: 0o644}},
		"another's file":               {old: access{mode: 0o666, owner: "theirs"}, perm: 0o666, refused: true},
		"another's group":              {old: access{mode: 0o640, group: "theirs"}, perm: 0o666, refused: true},
		"a group that is shut out":     {old: access{mode: 0o604, group: "theirs"}, perm: 0o666, refused: true},
	} {
		for _, size := range putSizes {
			old, data := nfstest.File("old"), noise(size)
			old.Mode, old.Owner, old.Group, old.ACL = test.old.mode, test.old.owner, test.old.group, test.old.acl
			server := nfstest.New(old.Named("file"))
			server.MayGiveTo, server.Root.ACL = []string{"ours"}, []nfstest.ACE{{Rights: read, Who: "inherits"}}
			err := connect(t, server).WriteFile("file", data, test.perm)
			if test.refused {
				must.Match(t, err, nfs4.ErrAccessNotKept)
				must.Match(t, err, fs.ErrPermission)
				if wantFiles(t, server, map[string]string{"file": "old"}); server.Count(nfstest.Write) > 0 {
					t.Errorf("%s: data was written first", name)
				}
				continue
			}
			must.OK(t, err)
			wantFiles(t, server, map[string]string{"file": string(data)})
			got, want := server.Find("file"), test.want
			if got.Mode != want.mode || got.Owner != want.owner || got.Group != want.group || !slices.Equal(got.ACL, want.acl) {
				t.Errorf("%s, %d bytes: got %#o %q %q %v, want %+v", name, size, got.Mode, got.Owner, got.Group, got.ACL, want)
			}
		}
	}
}

func TestPutSeesAccessThatChangesMeanwhile(t *testing.T) {
	server := withOldFile()
	old := server.Find("file")
	server.After = at(nfstest.Write, 2, func() { server.Locked(func() { old.Mode = 0o600 }) })
	if must.OK(t, connect(t, server).WriteFile("file", noise(putSizes[1]), 0o644)); server.Mode("file") != 0o600 {
		t.Errorf("the mode is %#o", server.Mode("file"))
	}
}

func TestPutNewIgnoresTheOldFile(t *testing.T) {
	server := withOldFile()
	server.Find("file").Owner = "theirs"
	must.OK(t, connect(t, server).PutNew("file", bytes.NewReader(nil), 0o755))
	if got := server.Find("file"); got.Mode != 0o755 || got.Owner != "" {
		t.Errorf("got %#o of %q", got.Mode, got.Owner)
	}
}

func TestEveryStatusHasAName(t *testing.T) {
	for status := nfs4.Status(10001); status <= 10087; status++ {
		if unassigned := status == 10002 || status == 10073; strings.Contains(status.Error(), "(NFS4ERR_") == unassigned {
			t.Errorf("status %d says %q", uint32(status), status.Error())
		}
	}
}

func TestAServerWithOnlyOlderVersionsOverRDMA(t *testing.T) {
	scripted := nfstest.New()
	scripted.Before = refuse(nfstest.ExchangeID, 1, 1, 10021)
	if _, err := nfs4.Dial(t.Context(), serveRDMA(t, scripted, nil).Addr().String(), nil); err == nil || !strings.Contains(err.Error(), "or use TCP") {
		t.Errorf("got %v", err)
	}
}

func TestPutFailsIfTheServerRefusesTheACL(t *testing.T) {
	for _, perm := range []fs.FileMode{0o666, 0o644} {
		const deny, badOwner = 1, 10039
		server := withOldFile()
		old := server.Find("file")
		old.Mode, old.ACL = 0o664, []nfstest.ACE{{Type: deny, Rights: 1, Who: "1003"}}
		server.Before = func(op uint32, _ int) uint32 {
			if op == nfstest.SetAttr && server.Count(nfstest.SetAttr) <= server.Count(nfstest.Open) {
				return badOwner // each file's first, which has the ACL
			}
			return 0
		}
		must.Match(t, connect(t, server).WriteFile("file", []byte("new"), perm), nfs4.ErrAccessNotKept)
		wantFiles(t, server, map[string]string{"file": "old"})
	}
}

func TestOnlyInheritedRightsAreADefaultACL(t *testing.T) {
	const audit, byFiles, byDirectories = 2, 1, 2
	for entry, want := range map[nfstest.ACE]bool{
		{Flags: byFiles | byDirectories}: true, {Flags: byDirectories}: false, {}: false, {Type: audit, Flags: byFiles | byDirectories}: false,
	} {
		server := nfstest.New()
		server.Root.ACL = []nfstest.ACE{entry}
		if got := must.Value(connect(t, server).HasDefaultACL(".")); got != want {
			t.Errorf("%+v: got %v", entry, got)
		}
	}
}
